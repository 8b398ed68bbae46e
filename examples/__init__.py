"""Tasks of your own, written as you would write them."""
