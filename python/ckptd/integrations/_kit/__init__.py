"""What the adapters share. An adapter only translates between its framework and these.

checkpointers   what they need of a `Checkpointer` beyond its public methods
open_runs       runs that an adapter opens for its user, and closes at the latest at exit
objects         objects in a framework's checkpoint that must be pickled
files           the small files that an adapter keeps beside a run
compat          what Python has no public hook for
"""
