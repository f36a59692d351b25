"""The one reading of the runs that a user has timed, which every command shares."""
