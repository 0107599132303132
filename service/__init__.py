"""The API server: run life cycle, scheduler, store, dashboard and notifications."""
