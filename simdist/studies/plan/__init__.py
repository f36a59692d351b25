"""Which cluster should we buy or rent?"""
