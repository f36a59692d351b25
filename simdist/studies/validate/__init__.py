"""How far is simdist from measured runs?"""
