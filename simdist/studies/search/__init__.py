"""Which layout is the fastest that fits?"""
