"""The only place that touches Lightning's private names. tests/_lightning/test_canaries.py checks each of them."""
