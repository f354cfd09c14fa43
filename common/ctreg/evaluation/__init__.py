"""Score registration methods on a data set, and compare them."""
