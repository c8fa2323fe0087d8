"""One file for each kind of value. Each ends with its `HANDLER`, and `ckptd._handlers` lists them."""
