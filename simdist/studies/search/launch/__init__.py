"""How to start the job that was timed, in the program that it was timed for."""
