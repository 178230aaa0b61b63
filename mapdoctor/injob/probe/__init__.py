"""Inside the job: hooks, heartbeats and the snapshot at fork. It starts no thread and changes no result."""
