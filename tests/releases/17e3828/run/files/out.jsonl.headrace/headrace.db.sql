CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO alembic_version VALUES ('0007');
CREATE TABLE jobs (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	idempotency_key TEXT,
	fingerprint TEXT,
	endpoint TEXT NOT NULL,
	model TEXT NOT NULL,
	priority SMALLINT,
	status TEXT NOT NULL,
	attempts INTEGER NOT NULL,
	worker_id TEXT,
	expires_at DOUBLE,
	dispatched_at DOUBLE,
	message_id TEXT,
	started_at DOUBLE,
	finished_at DOUBLE,
	batch_id TEXT,
	end_number INTEGER,
	custom_id TEXT,
	webhook_url TEXT,
	metadata TEXT NOT NULL,
	error TEXT,
	result TEXT,
	body TEXT NOT NULL, crashes INTEGER DEFAULT '0' NOT NULL, checkpoint TEXT, tokens INTEGER DEFAULT '256' NOT NULL, prefix TEXT DEFAULT '' NOT NULL, place DOUBLE, tier SMALLINT, fallback_at DOUBLE, fallback TEXT, digest TEXT, revision TEXT, twin_id TEXT,
	PRIMARY KEY (id)
);
INSERT INTO jobs VALUES ('job_18f5b4b500a77d0bc9b5e8bb00000001', 'default', 1798542315.753, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b4b4bf3263df6d2b254bc68314b5', NULL, NULL, 'job_18f5b4b500a77d0bc9b5e8bb00000001', 1798542327.364, 1798542328.21, 'batch_18f5b4b500a77d0bc9b5e8bb85219110', 1, '"short-0"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4b500a77d0bc9b5e8bb00000001","object":"chat.completion","created":1798542328,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"onihooyz","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":15,"completion_tokens":8,"total_tokens":23,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Short 0"}],"temperature":1,"max_tokens":8,"top_k":3}', 0, NULL, 11, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4b500a77d0bc9b5e8bb00000002', 'default', 1798542315.753, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b4b4bf3263df6d2b254bc68314b5', NULL, NULL, 'job_18f5b4b500a77d0bc9b5e8bb00000002', 1798542327.364, 1798542328.21, 'batch_18f5b4b500a77d0bc9b5e8bb85219110', 2, '"short-1"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4b500a77d0bc9b5e8bb00000002","object":"chat.completion","created":1798542328,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"aohxgnnn","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":15,"completion_tokens":8,"total_tokens":23,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Short 1"}],"temperature":1,"max_tokens":8,"top_k":3}', 0, NULL, 11, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4b500a77d0bc9b5e8bb00000003', 'default', 1798542315.753, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, NULL, 'job_18f5b4b500a77d0bc9b5e8bb00000003', NULL, NULL, 'batch_18f5b4b500a77d0bc9b5e8bb85219110', NULL, '"long-0"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 0"}],"temperature":0,"max_tokens":80}', 0, '["fp_2105ba4a4aabb117",8587572456321012097,[[0,[73,73,80,91,90],[],null]]]', 83, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4b500a77d0bc9b5e8bb00000004', 'default', 1798542315.753, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, NULL, 'job_18f5b4b500a77d0bc9b5e8bb00000004', NULL, NULL, 'batch_18f5b4b500a77d0bc9b5e8bb85219110', NULL, '"long-1"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 1"}],"temperature":0,"max_tokens":80}', 0, '["fp_2105ba4a4aabb117",1748377848155948257,[[0,[80,78,78,78,78],[],null]]]', 83, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4b500a77d0bc9b5e8bb00000005', 'default', 1798542315.753, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, 1798542327.403, 'job_18f5b4b500a77d0bc9b5e8bb00000005', NULL, NULL, 'batch_18f5b4b500a77d0bc9b5e8bb85219110', NULL, '"long-2"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 2"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, 3, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b4b500a77d0bc9b5e8bb00000006', 'default', 1798542315.753, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, 1798542327.403, 'job_18f5b4b500a77d0bc9b5e8bb00000006', NULL, NULL, 'batch_18f5b4b500a77d0bc9b5e8bb85219110', NULL, '"long-3"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 3"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, 3, NULL, NULL, NULL, NULL, NULL);
CREATE INDEX jobs_by_tenant ON jobs (tenant, id) WHERE batch_id IS NULL;
CREATE INDEX jobs_by_status ON jobs (tenant, status, id) WHERE batch_id IS NULL;
CREATE UNIQUE INDEX jobs_by_key ON jobs (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_dispatched ON jobs (dispatched_at) WHERE status = 'queued' AND dispatched_at IS NOT NULL;
CREATE INDEX jobs_expiring ON jobs (expires_at) WHERE status = 'queued' AND expires_at IS NOT NULL;
CREATE INDEX jobs_running ON jobs (worker_id) WHERE status = 'in_progress';
CREATE INDEX jobs_ended ON jobs (finished_at) WHERE batch_id IS NULL AND finished_at IS NOT NULL;
CREATE INDEX lines_ended ON jobs (batch_id, end_number) WHERE end_number IS NOT NULL;
CREATE TABLE workers (
	id TEXT NOT NULL,
	model TEXT NOT NULL,
	slots INTEGER NOT NULL,
	expires_at DOUBLE NOT NULL, revision TEXT DEFAULT '' NOT NULL, rate DOUBLE DEFAULT '0' NOT NULL, recent_rates TEXT, kv_use DOUBLE DEFAULT '0' NOT NULL,
	PRIMARY KEY (id)
);
CREATE TABLE models (
	name TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO models VALUES ('tiny', 1798542315.074);
CREATE TABLE leases (
	name TEXT NOT NULL,
	holder TEXT NOT NULL,
	expires_at DOUBLE NOT NULL,
	PRIMARY KEY (name)
);
CREATE TABLE files (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	idempotency_key TEXT,
	fingerprint TEXT,
	expires_at DOUBLE,
	size BIGINT,
	batch_id TEXT,
	is_errors BOOLEAN NOT NULL,
	filename TEXT NOT NULL, min_lines BIGINT,
	PRIMARY KEY (id)
);
INSERT INTO files VALUES ('file-18f5b4b4fc388c38f7091a438792f68d', 'default', 1798542315.63, 'cfb6fb3682436b455c44c9d8a4d1f196da7ae1edce48256cf7a3262320e64f69', 'fdf017ba326313f5231fd2c10647c41b5fd54dde7ef7f95b861618c97f4fb9975929f7b7e02ed2cf9b34bf3e40d2256cb3971e3f556bd1c01ee678f60084e3c5', NULL, 950, NULL, 0, '"in.jsonl"', 6);
CREATE INDEX files_by_tenant ON files (tenant, id);
CREATE UNIQUE INDEX files_by_key ON files (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE TABLE file_chunks (
	file_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	content BLOB NOT NULL,
	PRIMARY KEY (file_id, number)
);
INSERT INTO file_chunks VALUES ('file-18f5b4b4fc388c38f7091a438792f68d', 0, X'7b22637573746f6d5f6964223a202273686f72742d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202253686f72742030227d5d2c202274656d7065726174757265223a20312c20226d61785f746f6b656e73223a20382c2022746f705f6b223a20337d7d0a7b22637573746f6d5f6964223a202273686f72742d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202253686f72742031227d5d2c202274656d7065726174757265223a20312c20226d61785f746f6b656e73223a20382c2022746f705f6b223a20337d7d0a7b22637573746f6d5f6964223a20226c6f6e672d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672030227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672031227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d32222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672032227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d33222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672033227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a');
CREATE TABLE batches (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	idempotency_key TEXT,
	fingerprint TEXT,
	endpoint TEXT NOT NULL,
	input_file_id TEXT NOT NULL,
	retry_of TEXT,
	model_override TEXT,
	default_model TEXT,
	model TEXT,
	priority SMALLINT NOT NULL,
	status TEXT NOT NULL,
	completion_window TEXT NOT NULL,
	expires_at DOUBLE,
	validated_at DOUBLE,
	cancelling_at DOUBLE,
	finished_at DOUBLE,
	due_at DOUBLE,
	leased_until DOUBLE,
	bytes_read BIGINT NOT NULL,
	lines_read BIGINT NOT NULL,
	lines_swept BIGINT NOT NULL,
	total BIGINT NOT NULL,
	completed BIGINT NOT NULL,
	failed BIGINT NOT NULL,
	output_bytes BIGINT NOT NULL,
	error_bytes BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	output_file_id TEXT,
	error_file_id TEXT,
	output_seconds INTEGER,
	webhook_url TEXT,
	errors TEXT NOT NULL,
	metadata TEXT, place DOUBLE DEFAULT '0' NOT NULL, paused BOOLEAN DEFAULT 0 NOT NULL, cache BOOLEAN DEFAULT 0 NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO batches VALUES ('batch_18f5b4b500a77d0bc9b5e8bb85219110', 'default', 1798542315.753, 'cfb6fb3682436b455c44c9d8a4d1f196da7ae1edce48256cf7a3262320e64f69', '55301276b3ecf601be4a46d866a035f467c6ca673753931a0d58fb578c802baf', '/v1/chat/completions', 'file-18f5b4b4fc388c38f7091a438792f68d', NULL, 'tiny', 'tiny', 'tiny', 2, 'in_progress', 'none', NULL, 1798542315.927, NULL, NULL, NULL, NULL, 950, 6, 0, 6, 2, 0, 1158, 0, 30, 0, 16, NULL, NULL, NULL, NULL, '[]', NULL, 1798542315.753, 0, 0);
CREATE INDEX batches_by_tenant ON batches (tenant, id);
CREATE UNIQUE INDEX batches_by_key ON batches (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX files_by_age ON files (created_at);
CREATE INDEX files_expiring ON files (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX batches_due ON batches (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX batches_ended ON batches (finished_at) WHERE finished_at IS NOT NULL;
CREATE TABLE tenants (
	name TEXT NOT NULL,
	webhook_secret TEXT NOT NULL, weight DOUBLE DEFAULT '1' NOT NULL, max_running INTEGER, reserved_slots INTEGER DEFAULT '0' NOT NULL, requests_per_minute DOUBLE, max_priority SMALLINT DEFAULT '0' NOT NULL, paid_until DOUBLE DEFAULT '0' NOT NULL,
	PRIMARY KEY (name)
);
CREATE TABLE webhook_endpoints (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	idempotency_key TEXT,
	fingerprint TEXT,
	updated_at DOUBLE NOT NULL,
	enabled BOOLEAN NOT NULL,
	name TEXT NOT NULL,
	url TEXT NOT NULL,
	event_types TEXT NOT NULL,
	secret TEXT NOT NULL,
	old_secret TEXT,
	old_secret_expires_at DOUBLE,
	PRIMARY KEY (id)
);
CREATE TABLE webhook_deliveries (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	event_id TEXT NOT NULL,
	event_type TEXT NOT NULL,
	subject_id TEXT NOT NULL,
	endpoint_id TEXT,
	url TEXT NOT NULL,
	receiver TEXT NOT NULL,
	status TEXT NOT NULL,
	failures INTEGER NOT NULL,
	due_at DOUBLE,
	leased_until DOUBLE,
	finished_at DOUBLE,
	attempts TEXT NOT NULL,
	PRIMARY KEY (id)
);
CREATE UNIQUE INDEX webhook_endpoints_by_key ON webhook_endpoints (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX webhook_endpoints_by_tenant ON webhook_endpoints (tenant, id);
CREATE INDEX deliveries_by_tenant ON webhook_deliveries (tenant, id);
CREATE INDEX deliveries_by_status ON webhook_deliveries (tenant, status, id);
CREATE INDEX deliveries_due ON webhook_deliveries (receiver, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_leased ON webhook_deliveries (leased_until) WHERE leased_until IS NOT NULL;
CREATE INDEX deliveries_ended ON webhook_deliveries (finished_at) WHERE finished_at IS NOT NULL;
CREATE TABLE api_keys (
	id TEXT NOT NULL,
	digest TEXT NOT NULL,
	hint TEXT NOT NULL,
	tenant TEXT NOT NULL,
	is_admin BOOLEAN NOT NULL,
	created_at DOUBLE NOT NULL,
	revoked_at DOUBLE,
	PRIMARY KEY (id),
	UNIQUE (digest)
);
CREATE TABLE feeds (
	batch_id TEXT NOT NULL,
	model TEXT NOT NULL,
	lines BIGINT NOT NULL,
	tokens BIGINT NOT NULL,
	PRIMARY KEY (batch_id, model)
);
INSERT INTO feeds VALUES ('batch_18f5b4b500a77d0bc9b5e8bb85219110', 'tiny', 4, 332);
CREATE INDEX jobs_waiting ON jobs (model, priority, tenant, place, id, tokens) WHERE status = 'queued' AND dispatched_at IS NULL AND batch_id IS NULL;
CREATE INDEX jobs_by_prefix ON jobs (model, priority, tenant, prefix, place) WHERE status = 'queued' AND dispatched_at IS NULL AND batch_id IS NULL AND prefix != '';
CREATE INDEX jobs_by_deadline ON jobs (model, priority, tenant, expires_at, id, tokens) WHERE status = 'queued' AND dispatched_at IS NULL AND batch_id IS NULL AND expires_at IS NOT NULL;
CREATE INDEX lines_waiting ON jobs (batch_id, model, prefix, id) WHERE status = 'queued' AND dispatched_at IS NULL AND batch_id IS NOT NULL AND twin_id IS NULL;
CREATE INDEX lines_parked ON jobs (twin_id) WHERE status = 'queued' AND twin_id IS NOT NULL;
CREATE INDEX jobs_falling_back ON jobs (fallback_at) WHERE status = 'queued' AND fallback_at IS NOT NULL;
CREATE INDEX jobs_by_digest ON jobs (digest, revision) WHERE digest IS NOT NULL AND message_id IS NOT NULL;
CREATE TABLE deltas (
	job_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	content TEXT NOT NULL,
	checkpoint TEXT NOT NULL,
	PRIMARY KEY (job_id, number)
);
CREATE TABLE pauses (
	model TEXT NOT NULL,
	priority SMALLINT NOT NULL,
	PRIMARY KEY (model, priority)
);
CREATE TABLE journal (
	id INTEGER NOT NULL,
	ended TEXT NOT NULL,
	totals TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO journal VALUES (1, '[["tiny",2,"completed",false,11,11.611000061035156,12.454999923706055,[15,0,8],[0.06269506700004968,0.10873333414286078]],["tiny",2,"completed",false,11,11.611000061035156,12.454999923706055,[15,0,8],[0.03642021899986503,0.10873730599999883]]]', '[]');
INSERT INTO journal VALUES (2, '[]', '[["step_sequences",-1,"tiny",24],["step_sequences",1,"tiny",12],["engine_tokens",-1,"tiny",78],["preemptions",-1,"tiny",0]]');
INSERT INTO journal VALUES (3, '[]', '[["step_sequences",-1,"tiny",2],["step_sequences",1,"tiny",1],["engine_tokens",-1,"tiny",2],["preemptions",-1,"tiny",0]]');
CREATE TABLE survey (
	id INTEGER NOT NULL,
	totals TEXT NOT NULL,
	findings TEXT NOT NULL,
	scalers TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO survey VALUES (1, '[["cold_start_seconds",-1,"tiny",12.014311613000018],["cold_start_seconds",8,"tiny",1]]', '{"object":"list","as_of":1798542327.443,"data":[{"model":"tiny","priority":"high","paused":false,"depth":0,"tokens":0,"running":0,"oldest_seconds":0.0,"drain_rate":0.0,"p50_seconds":null,"p95_seconds":null,"target_seconds":30.0},{"model":"tiny","priority":"normal","paused":false,"depth":0,"tokens":0,"running":0,"oldest_seconds":0.0,"drain_rate":0.0,"p50_seconds":null,"p95_seconds":null,"target_seconds":300.0},{"model":"tiny","priority":"low","paused":false,"depth":4,"tokens":332,"running":2,"oldest_seconds":11.690000057220459,"drain_rate":0.0,"p50_seconds":null,"p95_seconds":null,"target_seconds":3600.0}],"models":[{"model":"tiny","workers":1,"desired_workers":1,"kv_use":0.0,"tokens_per_second":0.0,"worker_rate":0.0}]}', '{"tiny":{"at":1798542327.443,"desired":1,"rate":0,"unfinished":[0,0,0],"arrivals":[0,0,0],"earlier_arrivals":[0.0,0.0,0.0],"wishes":[[1798542327.443,1]]}}');
