"""The durable job queue. It holds all broker traffic, and all SQL except the migrations."""
