"""When ranks synchronize, and what that asks of the optimizer. It knows no front end."""
