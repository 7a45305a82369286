"""`ssdserve loadtest`: sends photos from several processes, checks the replies, and times them."""
