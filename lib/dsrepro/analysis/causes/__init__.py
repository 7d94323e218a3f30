"""Why a run departs. Each file fits one kind of explanation, and `explain` puts them to the test."""
