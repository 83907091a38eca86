"""What FLOP/s and bandwidth did the traced run reach?"""
