"""Why is this job slow, and what should change?"""
