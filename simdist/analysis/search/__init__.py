"""Which layouts of a job are the fastest that fit?"""
