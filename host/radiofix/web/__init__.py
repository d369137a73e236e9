"""The HTTP server and the browser pages: live map, replay, survey and site editor."""
