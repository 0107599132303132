"""The pages that a browser gets. They read and change everything through the HTTP API."""
