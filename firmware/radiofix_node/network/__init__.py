"""Messages between nodes and the host: links, uplinks, routing, queues and the site's clock."""
