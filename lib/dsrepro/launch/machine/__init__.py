"""What there is to run on: devices, interpreters and clusters.

Open `environment.py` first. It joins an interpreter (`interpreter.py`), a device (`devices.py`) and a release
into the `Environment` that ranks get. `cluster.py` reaches other machines, `machine_lock.py` gives a timed
run this one to itself, and `driver.py` tells whether a process may still fork CUDA ranks. `machine_check.py`
and `trial_build.py` are `dsrepro doctor`.
"""
