"""The only place that touches Lightning's private names. tests/test_canaries.py checks each of them."""
