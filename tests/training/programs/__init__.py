"""Generated training programs, and the ways to run them: on real ranks, and in one process.

operations      what a program is made of
front_ends      what the scripts of each front end can do
generator       draws programs for a front end
bad_runs        draws programs in which training goes badly, and the script deals with that
search          finds a program that fails a check, and shrinks it
rewrites        turns a program into one whose result can be compared with another's
model           the parameters, the loss and the optimizers
reference       what a program should give, with no ranks and no compression
script          a program as a training script, completed by horovod_script or ddp_script
job, worker     hand programs to ranks that keep running
"""
