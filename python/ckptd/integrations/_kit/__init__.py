"""What the adapters share. An adapter only translates between its framework and these.

checkpointers   what they need of a `Checkpointer` beyond its public methods
open_runs       runs that an adapter opens for its user, and closes at the latest at exit
objects         objects in a framework's checkpoint that must be pickled
files           the small files that an adapter keeps beside a run
named_saves     saves that a framework names by a folder, and that live as long as it does
resuming        finds and loads such a save
folders         the marker in such a folder
ranks           has rank 0 act for all
fsdp            the shards of models and optimizers under FSDP
options         the options that users give an adapter
versions        the oldest releases of the frameworks that work
compat          what Python has no public hook for
"""
