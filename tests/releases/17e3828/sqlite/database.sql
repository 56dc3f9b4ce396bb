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
INSERT INTO jobs VALUES ('job_18f5b4947c8d7a960af85bb4d2bd4bbb', 'default', 1798542176.044, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4947c8d7a960af85bb4d2bd4bbb', 1798542176.089, 1798542176.171, NULL, NULL, NULL, 'http://receiver.invalid/hook', '{"text":"it''s \u00e9 \ud83c\udf0a \u0000 \\","nested":[1,{"a":null}]}', NULL, '{"id":"chatcmpl-18f5b4947c8d7a960af85bb4d2bd4bbb","object":"chat.completion","created":1798542176,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"hyomnmnn","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":13,"completion_tokens":8,"total_tokens":21,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Hello"}],"temperature":0,"max_tokens":8}', 0, NULL, 10, '', 1798542176.044, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b49488f2ffb91cda7e81c791d30a', 'default', 1798542176.261, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b49488f2ffb91cda7e81c791d30a', 1798542176.299, 1798542176.335, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"chatcmpl-18f5b49488f2ffb91cda7e81c791d30a","object":"chat.completion","created":1798542176,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"zoh","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":14,"completion_tokens":3,"total_tokens":17,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Stream"}],"temperature":0,"max_tokens":3,"stream":true}', 0, NULL, 6, '', 1798542176.261, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4949140123b19a429d3f1d10b9d', 'default', 1798542176.39, NULL, NULL, '/v1/responses', 'tiny', 1, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4949140123b19a429d3f1d10b9d', 1798542176.412, 1798542176.597, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"resp_18f5b4949140123b19a429d3f1d10b9d","object":"response","model":"tiny","status":"incomplete","background":false,"error":null,"incomplete_details":{"reason":"max_output_tokens"},"instructions":null,"max_output_tokens":16,"metadata":{},"output":[{"id":"msg_18f5b4949140123b19a429d3f1d10b9d","type":"message","role":"assistant","status":"incomplete","content":[{"type":"output_text","text":"hoaggjzoamnjnahy","annotations":[],"logprobs":[]}]}],"parallel_tool_calls":false,"temperature":1.0,"top_p":null,"text":{"format":{"type":"text"}},"tool_choice":"none","tools":[],"usage":{"input_tokens":15,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":16,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":31},"created_at":1798542176}', '{"input":"Respond","max_output_tokens":16,"temperature":1,"top_k":3}', 0, NULL, 19, '', 1798542176.39, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4949fa53f150fc3dab37497ca1e', 'default', 1798542176.634, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'failed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4949fa53f150fc3dab37497ca1e', 1798542176.65, 1798542176.663, NULL, NULL, NULL, NULL, '{}', '{"code":"context_length_exceeded","message":"The prompt has 528 tokens, and the context holds 512 including the answer."}', NULL, '{"messages":[{"role":"user","content":"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"}],"temperature":0,"max_tokens":8}', 0, NULL, 139, '110112b590b468ed2c', 1798542176.634, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b494a33e76ec9c62117ea44c123e', 'default', 1798542176.693, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b494a33e76ec9c62117ea44c123e', 1798542176.707, 1798542176.759, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"chatcmpl-18f5b494a33e76ec9c62117ea44c123e","object":"chat.completion","created":1798542176,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"zmmmrzmm","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":13,"completion_tokens":8,"total_tokens":21,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Cache"}],"temperature":0,"max_tokens":8}', 0, NULL, 10, '', 1798542176.693, 2, NULL, NULL, '3364fc5fc77f39c12e9edcea0266a88e201d51974e5f470f6f68397ff90664ea', 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b494a99d18a87fa232f0f25abd38', 'acme', 1798542176.801, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b494a99d18a87fa232f0f25abd38', 1798542176.821, 1798542176.876, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"chatcmpl-18f5b494a99d18a87fa232f0f25abd38","object":"chat.completion","created":1798542176,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"hoooooon","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":22,"completion_tokens":8,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Another tenant"}],"temperature":0,"max_tokens":8}', 0, NULL, 13, '', 1798542176.801, 1, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b494b2d9c99553def02900000001', 'default', 1798542176.956, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b494b2d9c99553def02900000001', 1798542177.071, 1798542177.138, 'batch_18f5b494b2d9c99553def0298fb16c69', 2, '"good"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b494b2d9c99553def02900000001","object":"chat.completion","created":1798542177,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"hznnmnmn","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":12,"completion_tokens":8,"total_tokens":20,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Good"}],"temperature":0,"max_tokens":8}', 0, NULL, 10, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b494b2d9c99553def02900000002', 'default', 1798542176.956, NULL, NULL, '/v1/chat/completions', '', NULL, 'failed', 0, NULL, NULL, NULL, NULL, NULL, 1798542176.956, 'batch_18f5b494b2d9c99553def0298fb16c69', 1, '"refused"', NULL, '{}', '{"code":"invalid_value","message":"body.temperature: Input should be less than or equal to 2.","param":"body.temperature"}', NULL, '{"messages":[{"role":"user","content":"Hot"}],"temperature":9,"max_tokens":8}', 0, NULL, 0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b494c81adeb81acf99ad0759cc1a', 'default', 1798542177.315, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'expired', 0, NULL, 1798542177.415, NULL, NULL, NULL, 1798542177.838, NULL, NULL, NULL, NULL, '{}', '{"code":"expired","message":"The job did not start within its expires_in."}', NULL, '{"messages":[{"role":"user","content":"Expire"}],"temperature":0,"max_tokens":8}', 0, NULL, 11, '', 1798542177.315, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b494e9b14662cf0dc7394d729f97', 'default', 1798542177.882, '200651a8b2d5912f692db89468a7d47d86a3ed6844f48f1b15f2be1d9c9a7e5e', 'bea31058657c5717f9b8844c9963adf74c12ac84b3b026f93a88127faaf3b914', '/v1/chat/completions', 'tiny', 2, 'cancelled', 0, NULL, 1798628577.882, NULL, NULL, NULL, 1798542177.945, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Cancel"}],"temperature":0,"max_tokens":8,"user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false}', 0, NULL, 11, '', 1798542177.882, 3, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b494ec1cde483b70433400000002', 'default', 1798542177.921, NULL, NULL, '/v1/chat/completions', '', NULL, 'failed', 0, NULL, NULL, NULL, NULL, NULL, 1798542177.921, 'batch_18f5b494ec1cde483b704334800957ca', 1, '"refused"', NULL, '{}', '{"code":"invalid_value","message":"body.temperature: Input should be less than or equal to 2.","param":"body.temperature"}', NULL, '{"messages":[{"role":"user","content":"Hot"}],"temperature":9,"max_tokens":8}', 0, NULL, 0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b494fb587373224f98f525447e86', 'default', 1798542178.173, NULL, NULL, '/v1/completions', 'tiny', 0, 'in_progress', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b494fb587373224f98f525447e86', 1798542178.405, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"prompt":"Half","n":2,"logprobs":0,"temperature":1,"top_k":3,"max_tokens":80}', 0, '["fp_2105ba4a4aabb117",7227838134897705977,[[0,[84,84,84,84,86,84,86,84,86,84,86,84,84,86,84,86,84,88],[[-3.1655046939849854,[]],[-2.8064820766448975,[]],[-2.5351803302764893,[]],[-2.529174327850342,[]],[-3.244558095932007,[]],[-2.8362808227539062,[]],[-2.600590467453003,[]],[-3.0066874027252197,[]],[-3.2074460983276367,[]],[-3.0366456508636475,[]],[-3.5125255584716797,[]],[-3.056053400039673,[]],[-2.9556539058685303,[]],[-3.4555413722991943,[]],[-3.1043355464935303,[]],[-3.4204421043395996,[]],[-3.039226770401001,[]],[-3.8261711597442627,[]]],null],[1,[86,86,84,86,84,86,84,84,86,74,86,84,86,91,84,86,87,73],[[-3.480750560760498,[]],[-3.5899503231048584,[]],[-2.969285249710083,[]],[-3.384981155395508,[]],[-3.031696081161499,[]],[-3.3268518447875977,[]],[-3.1341559886932373,[]],[-3.1691362857818604,[]],[-3.2257590293884277,[]],[-4.094958782196045,[]],[-3.7633209228515625,[]],[-3.4792160987854004,[]],[-3.310588836669922,[]],[-4.292132377624512,[]],[-2.741910457611084,[]],[-3.788982391357422,[]],[-4.331584930419922,[]],[-4.526052951812744,[]]],null]]]', 161, '', 1798542178.173, 0, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 'default', 1798542178.193, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'in_progress', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 1798542178.41, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Half"}],"temperature":1,"max_tokens":80,"stream":true,"top_k":3}', 0, '["fp_2105ba4a4aabb117",7435797559182108330,[]]', 82, '', 1798542178.193, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000001', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4950109539ec096e99c00000001', 1798542178.41, 1798542180.518, 'batch_18f5b4950109539ec096e99cecd05f78', 2, '"short-0"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4950109539ec096e99c00000001","object":"chat.completion","created":1798542180,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"zohznouz","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":15,"completion_tokens":8,"total_tokens":23,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Short 0"}],"temperature":1,"max_tokens":8,"top_k":3}', 0, NULL, 11, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000002', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4950109539ec096e99c00000002', 1798542178.467, 1798542181.017, 'batch_18f5b4950109539ec096e99cecd05f78', 3, '"short-1"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4950109539ec096e99c00000002","object":"chat.completion","created":1798542181,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"omnnmwgh","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":15,"completion_tokens":8,"total_tokens":23,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Short 1"}],"temperature":1,"max_tokens":8,"top_k":3}', 0, NULL, 11, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000003', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'in_progress', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4950109539ec096e99c00000003', 1798542180.552, NULL, 'batch_18f5b4950109539ec096e99cecd05f78', NULL, '"long-0"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 0"}],"temperature":0,"max_tokens":80}', 0, '["fp_2105ba4a4aabb117",2230149136124765613,[[0,[73],[],null]]]', 83, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000004', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'in_progress', 1, 'worker_18f5b492528497c6c388a73c32b5fcca', NULL, NULL, 'job_18f5b4950109539ec096e99c00000004', 1798542181.026, NULL, 'batch_18f5b4950109539ec096e99cecd05f78', NULL, '"long-1"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 1"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000005', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, NULL, 'job_18f5b4950109539ec096e99c00000005', NULL, NULL, 'batch_18f5b4950109539ec096e99cecd05f78', NULL, '"long-2"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 2"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000006', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, NULL, 'job_18f5b4950109539ec096e99c00000006', NULL, NULL, 'batch_18f5b4950109539ec096e99cecd05f78', NULL, '"long-3"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 3"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b4950109539ec096e99c00000007', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', '', NULL, 'failed', 0, NULL, NULL, NULL, NULL, NULL, 1798542178.267, 'batch_18f5b4950109539ec096e99cecd05f78', 1, '"refused"', NULL, '{}', '{"code":"invalid_value","message":"body.temperature: Input should be less than or equal to 2.","param":"body.temperature"}', NULL, '{"messages":[{"role":"user","content":"Hot"}],"temperature":9,"max_tokens":8}', 0, NULL, 0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b495b16d70d7d8712318af98a053', 'default', 1798542181.228, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'queued', 0, NULL, 1798628581.228, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Wait"}],"temperature":0,"max_tokens":8,"user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false,"prediction":{},"modalities":["text"],"response_format":{"type":"text"}}', 0, NULL, 10, '', 1798542181.228, 2, NULL, NULL, 'fad084d39224aced5cb7086cbed37855bce5e6d889864f53df52a0af6cb3173c', NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b495b2aa24c18c3e192f5398b6ad', 'default', 1798542181.245, NULL, NULL, '/v1/chat/completions', 'tiny', 2, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Sample"}],"temperature":1,"max_tokens":8,"seed":7,"frequency_penalty":0.5,"stop":"never","top_k":3}', 0, NULL, 11, '', 1798542181.245, 3, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b495b40030aa769f032e95bae969', 'default', 1798542181.268, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Choose"}],"temperature":0,"max_tokens":8,"choice":["yes","no"]}', 0, NULL, 11, '', 1798542181.268, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b495b5c2e4071ab89f82cfec209b', 'default', 1798542181.297, NULL, NULL, '/v1/completions', 'tiny', 1, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"prompt":"Text","temperature":0,"best_of":1,"suffix":"","echo":false,"user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false}', 0, NULL, 257, '', 1798542181.297, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b495b898c6b3853120011ace06da', 'default', 1798542181.345, NULL, NULL, '/v1/responses', 'tiny', 1, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"input":"Later","temperature":0,"max_output_tokens":16,"tools":[],"include":[],"tool_choice":"auto","truncation":"disabled","user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false}', 0, NULL, 18, '', 1798542181.345, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO jobs VALUES ('job_18f5b495bf46db5e28293ca769167ff7', 'default', 1798542181.457, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'cancelled', 0, NULL, NULL, NULL, NULL, NULL, 1798542181.48, NULL, NULL, NULL, 'http://receiver.invalid/hook', '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Notify"}],"temperature":0,"max_tokens":8}', 0, NULL, 11, '', 1798542181.457, 2, NULL, NULL, NULL, NULL, NULL);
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
INSERT INTO workers VALUES ('worker_18f5b492528497c6c388a73c32b5fcca', 'tiny', 5, 1798542196.44, 'fp_2105ba4a4aabb117 512 None', 43.45874889498775, '[1.9856075995433775,1.2340010857764385,4.990107244454633,3.95650003605919]', 0.0068359375);
CREATE TABLE models (
	name TEXT NOT NULL,
	created_at DOUBLE NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO models VALUES ('tiny', 1798542164.005);
CREATE TABLE leases (
	name TEXT NOT NULL,
	holder TEXT NOT NULL,
	expires_at DOUBLE NOT NULL,
	PRIMARY KEY (name)
);
INSERT INTO leases VALUES ('dispatcher', 'holder_18f5b491c40c35b1da1e48aa3a2e1b2b', 1798542192.167);
INSERT INTO leases VALUES ('observer', 'holder_18f5b491c40d0ebdb162c9dece093f6a', 1798542194.167);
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
INSERT INTO files VALUES ('file-18f5b494b0038f35f5fc14f9351df185', 'default', 1798542176.906, NULL, NULL, 1798628576.906, 300, NULL, 0, '"in.jsonl"', 2);
INSERT INTO files VALUES ('file-18f5b494be48e629b54e293275cbb840', 'default', 1798542177.149, NULL, NULL, NULL, 576, 'batch_18f5b494b2d9c99553def0298fb16c69', 0, '"batch_18f5b494b2d9c99553def0298fb16c69_output.jsonl"', NULL);
INSERT INTO files VALUES ('file-18f5b494be88ce3a50984c48d9ab1458', 'default', 1798542177.149, NULL, NULL, NULL, 459, 'batch_18f5b494b2d9c99553def0298fb16c69', 1, '"batch_18f5b494b2d9c99553def0298fb16c69_error.jsonl"', NULL);
INSERT INTO files VALUES ('file-18f5b494c16bb91e9f49db78b4d263eb', 'default', 1798542177.198, NULL, NULL, 1798628577.198, 23, NULL, 0, '"in.jsonl"', 0);
INSERT INTO files VALUES ('file-18f5b494f46cc4bb11a284849efb00d8', 'default', 1798542178.062, NULL, NULL, NULL, 459, 'batch_18f5b494ec1cde483b704334800957ca', 1, '"batch_18f5b494ec1cde483b704334800957ca_error.jsonl"', NULL);
INSERT INTO files VALUES ('file-18f5b494fe194a9755ed91a8da20a4a6', 'default', 1798542178.216, NULL, NULL, 1798628578.216, 1101, NULL, 0, '"in.jsonl"', 7);
CREATE INDEX files_by_tenant ON files (tenant, id);
CREATE UNIQUE INDEX files_by_key ON files (tenant, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE TABLE file_chunks (
	file_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	content BLOB NOT NULL,
	PRIMARY KEY (file_id, number)
);
INSERT INTO file_chunks VALUES ('file-18f5b494b0038f35f5fc14f9351df185', 0, X'7b22637573746f6d5f6964223a2022676f6f64222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022476f6f64227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a20387d7d0a7b22637573746f6d5f6964223a202272656675736564222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022486f74227d5d2c202274656d7065726174757265223a20392c20226d61785f746f6b656e73223a20387d7d0a');
INSERT INTO file_chunks VALUES ('file-18f5b494c16bb91e9f49db78b4d263eb', 0, X'54686973206c696e65206973206e6f74204a534f4e2e0a');
INSERT INTO file_chunks VALUES ('file-18f5b494fe194a9755ed91a8da20a4a6', 0, X'7b22637573746f6d5f6964223a202273686f72742d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202253686f72742030227d5d2c202274656d7065726174757265223a20312c20226d61785f746f6b656e73223a20382c2022746f705f6b223a20337d7d0a7b22637573746f6d5f6964223a202273686f72742d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202253686f72742031227d5d2c202274656d7065726174757265223a20312c20226d61785f746f6b656e73223a20382c2022746f705f6b223a20337d7d0a7b22637573746f6d5f6964223a20226c6f6e672d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672030227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672031227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d32222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672032227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d33222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672033227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a202272656675736564222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022486f74227d5d2c202274656d7065726174757265223a20392c20226d61785f746f6b656e73223a20387d7d0a');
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
INSERT INTO batches VALUES ('batch_18f5b494b2d9c99553def0298fb16c69', 'default', 1798542176.956, NULL, NULL, '/v1/chat/completions', 'file-18f5b494b0038f35f5fc14f9351df185', NULL, NULL, 'tiny', 'tiny', 2, 'completed', '24h', 1798628576.956, 1798542177.019, NULL, 1798542177.15, NULL, NULL, 300, 2, 0, 2, 1, 1, 576, 459, 12, 0, 8, 'file-18f5b494be48e629b54e293275cbb840', 'file-18f5b494be88ce3a50984c48d9ab1458', NULL, NULL, '[]', '{"purpose":"recording"}', 1798542176.956, 0, 0);
INSERT INTO batches VALUES ('batch_18f5b494c29082e2276dad5b4edefbb9', 'default', 1798542177.219, NULL, NULL, '/v1/chat/completions', 'file-18f5b494c16bb91e9f49db78b4d263eb', NULL, NULL, 'tiny', NULL, 2, 'failed', '24h', 1798628577.219, NULL, NULL, 1798542177.251, NULL, NULL, 23, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL, NULL, '[{"code":"invalid_json_line","message":"The line is not JSON: Expecting value at column 1. The file must hold one JSON object a line, in UTF-8.","param":null,"line":1}]', '{"purpose":"recording"}', 1798542177.219, 0, 0);
INSERT INTO batches VALUES ('batch_18f5b494ec1cde483b704334800957ca', 'default', 1798542177.921, '200651a8b2d5912f692db89468a7d47d86a3ed6844f48f1b15f2be1d9c9a7e5e', '44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a ''batch_18f5b494b2d9c99553def0298fb16c69''', '/v1/chat/completions', 'file-18f5b494b0038f35f5fc14f9351df185', 'batch_18f5b494b2d9c99553def0298fb16c69', NULL, 'tiny', NULL, 2, 'completed', '24h', 1798628577.921, 1798542178.029, NULL, 1798542178.063, NULL, NULL, 77, 2, 0, 1, 0, 1, 0, 459, 0, 0, 0, NULL, 'file-18f5b494f46cc4bb11a284849efb00d8', NULL, NULL, '[]', '{"purpose":"recording"}', 1798542177.921, 0, 0);
INSERT INTO batches VALUES ('batch_18f5b4950109539ec096e99cecd05f78', 'default', 1798542178.267, NULL, NULL, '/v1/chat/completions', 'file-18f5b494fe194a9755ed91a8da20a4a6', NULL, NULL, 'tiny', 'tiny', 2, 'in_progress', '24h', 1798628578.267, 1798542178.308, NULL, NULL, 1798628578.267, NULL, 1101, 7, 0, 7, 2, 1, 1158, 459, 30, 0, 16, NULL, NULL, NULL, NULL, '[]', '{"purpose":"recording"}', 1798542178.267, 0, 0);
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
INSERT INTO tenants VALUES ('default', 'whsec_c2lnbnMgYSByZWNvcmRlZCB3ZWJob29r', 1.0, NULL, 0, NULL, 0, 0.0);
INSERT INTO tenants VALUES ('acme', 'whsec_kruJ7jFGTO9MPvcvEnBjpNlhluO9ITCxhBG9Jt5mFe4=', 2.5, 3, 1, 600.0, 1, 1798542176.8899999);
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
INSERT INTO webhook_endpoints VALUES ('whe_18f5b495bacf0f3d6069d191ffd5a4b3', 'default', 1798542181.382, NULL, NULL, 1798542181.417, 1, '"cancellations"', 'http://receiver.invalid/endpoint', '["job.cancelled"]', 'whsec_8fBRvEWDD6pmMAd9EXauV78qT5dxV+l1U/JStMRlmNk=', 'whsec_rCw8rWRPOp1Ij2lGIGAvNtnusVM4+hqoR7dnRCFcfX8=', 1798628581.417);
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
INSERT INTO webhook_deliveries VALUES ('whd_18f5b49484579457b9973b8b7819b776', 'default', 1798542176.177, 'evt_18f5b494845737c9b967718d3fb1b4ee', 'job.completed', 'job_18f5b4947c8d7a960af85bb4d2bd4bbb', NULL, 'http://receiver.invalid/hook', 'default receiver.invalid', 'delivered', 0, NULL, NULL, 1798542176.287, '[{"at":1798542176.268131,"status_code":204,"error":null}]');
INSERT INTO webhook_deliveries VALUES ('whd_18f5b495c0b87e401f6651afdeed780f', 'default', 1798542181.481, 'evt_18f5b495c0b8379ba9ec6444e3395f3f', 'job.cancelled', 'job_18f5b495bf46db5e28293ca769167ff7', 'whe_18f5b495bacf0f3d6069d191ffd5a4b3', 'http://receiver.invalid/endpoint', 'whe_18f5b495bacf0f3d6069d191ffd5a4b3', 'pending', 1, 1798542186.1194603, NULL, NULL, '[{"at":1798542181.5430367,"status_code":503,"error":null}]');
INSERT INTO webhook_deliveries VALUES ('whd_18f5b495c0b88dd3c3c04e3913ae126d', 'default', 1798542181.481, 'evt_18f5b495c0b8379ba9ec6444e3395f3f', 'job.cancelled', 'job_18f5b495bf46db5e28293ca769167ff7', NULL, 'http://receiver.invalid/hook', 'default receiver.invalid', 'pending', 1, 1798542185.6909256, NULL, NULL, '[{"at":1798542181.549177,"status_code":503,"error":null}]');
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
INSERT INTO api_keys VALUES ('key_18f5b48c8a9bb263990aa1d8d8345ee2', '1c553fbb86a6fbb54e64089981b51b9581ed6ba9fc4544d8b9850157ac26a6b3', '...da05', 'default', 1, 1798542141.919, NULL);
INSERT INTO api_keys VALUES ('key_18f5b48d6aa6939a1a44d24f7dff4c01', 'e3599780d6ce74841f94ea41287208b7940c54d6f6e378e2ae23ce849bc0f484', '...afbe', 'acme', 0, 1798542145.678, NULL);
INSERT INTO api_keys VALUES ('key_18f5b48e6f077acf9e83adcd15392573', '9f64d4dce698e78ebd89063d68a60dc4e390dbb4efcbf5f9e0618832282350e2', '...360f', 'acme', 0, 1798542150.05, 1798542154.038);
CREATE TABLE feeds (
	batch_id TEXT NOT NULL,
	model TEXT NOT NULL,
	lines BIGINT NOT NULL,
	tokens BIGINT NOT NULL,
	PRIMARY KEY (batch_id, model)
);
INSERT INTO feeds VALUES ('batch_18f5b4950109539ec096e99cecd05f78', 'tiny', 4, 332);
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
INSERT INTO deltas VALUES ('job_18f5b49488f2ffb91cda7e81c791d30a', 1, '{"index":0,"delta":{"role":"assistant","content":"z"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",2412924505908626924,[[0,[91],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b49488f2ffb91cda7e81c791d30a', 2, '{"index":0,"delta":{"content":"o"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",2412924505908626924,[[0,[80],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b49488f2ffb91cda7e81c791d30a', 3, '{"index":0,"delta":{"content":"h"},"logprobs":null,"finish_reason":"length"}', '["fp_2105ba4a4aabb117",2412924505908626924,[[0,[73],[],"length"]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 1, '{"index":0,"delta":{"role":"assistant","content":"h"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[73],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 2, '{"index":0,"delta":{"content":"y"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[90],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 3, '{"index":0,"delta":{"content":"n"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[79],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 4, '{"index":0,"delta":{"content":"n"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[79],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 5, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[78],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 6, '{"index":0,"delta":{"content":"n"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[79],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 7, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[78],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 8, '{"index":0,"delta":{"content":"q"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[82],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 9, '{"index":0,"delta":{"content":"h"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[73],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 10, '{"index":0,"delta":{"content":"i"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[74],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 11, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[78],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 12, '{"index":0,"delta":{"content":"w"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[88],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 13, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[78],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 14, '{"index":0,"delta":{"content":"z"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[91],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 15, '{"index":0,"delta":{"content":"n"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[79],[],null]]]');
INSERT INTO deltas VALUES ('job_18f5b494fcbcbe46b6ba0e0aab36ae6a', 16, '{"index":0,"delta":{"content":"n"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",7435797559182108330,[[0,[79],[],null]]]');
CREATE TABLE pauses (
	model TEXT NOT NULL,
	priority SMALLINT NOT NULL,
	PRIMARY KEY (model, priority)
);
INSERT INTO pauses VALUES ('tiny', 0);
INSERT INTO pauses VALUES ('tiny', 1);
INSERT INTO pauses VALUES ('tiny', 2);
CREATE TABLE journal (
	id INTEGER NOT NULL,
	ended TEXT NOT NULL,
	totals TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO journal VALUES (1, '[["tiny",1,"cancelled",true,11,null,0.023000001907348633,[0,0,0],null]]', '[]');
INSERT INTO journal VALUES (2, '[]', '[["webhook_tries",-1,"failed",1]]');
INSERT INTO journal VALUES (3, '[]', '[["webhook_tries",-1,"failed",1]]');
INSERT INTO journal VALUES (4, '[]', '[["step_sequences",-1,"tiny",14],["step_sequences",3,"tiny",2],["engine_tokens",-1,"tiny",21],["preemptions",-1,"tiny",0],["step_sequences",2,"tiny",1]]');
CREATE TABLE survey (
	id INTEGER NOT NULL,
	totals TEXT NOT NULL,
	findings TEXT NOT NULL,
	scalers TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO survey VALUES (1, '[["jobs_ended",-1,"tiny","normal","completed",5],["jobs_against_target",-1,"tiny","normal","met",5],["queue_delay_seconds",-1,"tiny","normal",0.1549999713897705],["queue_delay_seconds",0,"tiny","normal",6],["job_duration_seconds",-1,"tiny","normal",0.5419998168945312],["job_duration_seconds",2,"tiny","normal",2],["prompt_tokens",-1,"tiny",119],["cached_tokens",-1,"tiny",0],["output_tokens",-1,"tiny",67],["time_to_first_token_seconds",-1,"tiny","normal",0.2127074519648886],["time_to_first_token_seconds",1,"tiny","normal",1],["time_per_output_token_seconds",-1,"tiny","normal",0.036829129942924775],["time_per_output_token_seconds",2,"tiny","normal",4],["job_duration_seconds",1,"tiny","normal",3],["time_to_first_token_seconds",0,"tiny","normal",4],["time_per_output_token_seconds",3,"tiny","normal",1],["jobs_ended",-1,"tiny","normal","failed",1],["cold_start_seconds",-1,"tiny",8.580617293999921],["cold_start_seconds",7,"tiny",1],["webhook_tries",-1,"delivered",1],["webhook_lag_seconds",-1,0.09120345115661621],["webhook_lag_seconds",1,1],["step_sequences",-1,"tiny",115],["step_sequences",0,"tiny",51],["engine_tokens",-1,"tiny",240],["preemptions",-1,"tiny",0],["jobs_ended",-1,"","low","failed",3],["jobs_ended",-1,"tiny","low","completed",3],["queue_delay_seconds",-1,"tiny","low",0.45800018310546875],["queue_delay_seconds",2,"tiny","low",3],["job_duration_seconds",-1,"tiny","low",5.180999994277954],["job_duration_seconds",2,"tiny","low",1],["time_to_first_token_seconds",-1,"tiny","low",3.0484443931052283],["time_to_first_token_seconds",2,"tiny","low",1],["time_per_output_token_seconds",-1,"tiny","low",0.2959401049999997],["time_per_output_token_seconds",2,"tiny","low",1],["jobs_ended",-1,"tiny","normal","expired",1],["jobs_against_target",-1,"tiny","normal","missed",1],["jobs_ended",-1,"tiny","low","cancelled",1],["step_sequences",1,"tiny",1],["step_sequences",2,"tiny",6],["job_duration_seconds",5,"tiny","low",1],["time_to_first_token_seconds",4,"tiny","low",1],["time_per_output_token_seconds",6,"tiny","low",2],["job_duration_seconds",6,"tiny","low",1],["time_to_first_token_seconds",5,"tiny","low",1],["step_sequences",3,"tiny",8]]', '{"object":"list","as_of":1798542181.197,"data":[{"model":"tiny","priority":"high","paused":false,"depth":0,"tokens":0,"running":1,"oldest_seconds":0.0,"drain_rate":0.0,"p50_seconds":null,"p95_seconds":null,"target_seconds":30.0},{"model":"tiny","priority":"normal","paused":false,"depth":0,"tokens":0,"running":1,"oldest_seconds":0.0,"drain_rate":0.3488209823783489,"p50_seconds":0.07400012016296387,"p95_seconds":0.20599985122680664,"target_seconds":300.0},{"model":"tiny","priority":"low","paused":false,"depth":2,"tokens":166,"running":2,"oldest_seconds":2.930000066757202,"drain_rate":0.20929258942700935,"p50_seconds":2.250999927520752,"p95_seconds":2.749000072479248,"target_seconds":3600.0}],"models":[{"model":"tiny","workers":1,"desired_workers":1,"kv_use":0.0,"tokens_per_second":39.428288945450795,"worker_rate":216.73098194659812}]}', '{"tiny":{"at":1798542181.197,"desired":1,"rate":216.73098194659812,"unfinished":[161,82,0],"arrivals":[2.550866034785918,4.490739365868966,0],"earlier_arrivals":[0.011678631897590552,0.02779036381214084,0.0],"wishes":[[1798542181.197,1]]}}');
