"""Two runs in, the first step at which they part out. Neither has to be the right one."""
