"""How much GPU memory is in use, and does it grow?"""
