"""`ssdserve detect`'s way from the names on its command line to results that can be resumed."""
