"""The names of files, archives and URLs, as the commands take and show them."""
