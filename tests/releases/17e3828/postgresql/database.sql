SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.api_keys (
    id text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    hint text NOT NULL,
    tenant text NOT NULL,
    is_admin boolean NOT NULL,
    created_at double precision NOT NULL,
    revoked_at double precision
);
CREATE TABLE public.batches (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL,
    created_at double precision NOT NULL,
    idempotency_key text,
    fingerprint text,
    endpoint text NOT NULL,
    input_file_id text NOT NULL COLLATE pg_catalog."C",
    retry_of text COLLATE pg_catalog."C",
    model_override text,
    default_model text,
    model text,
    priority smallint NOT NULL,
    status text NOT NULL,
    completion_window text NOT NULL,
    expires_at double precision,
    validated_at double precision,
    cancelling_at double precision,
    finished_at double precision,
    due_at double precision,
    leased_until double precision,
    bytes_read bigint NOT NULL,
    lines_read bigint NOT NULL,
    lines_swept bigint NOT NULL,
    total bigint NOT NULL,
    completed bigint NOT NULL,
    failed bigint NOT NULL,
    output_bytes bigint NOT NULL,
    error_bytes bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    output_file_id text COLLATE pg_catalog."C",
    error_file_id text COLLATE pg_catalog."C",
    output_seconds integer,
    webhook_url text,
    errors text NOT NULL,
    metadata text,
    place double precision DEFAULT '0'::double precision NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    cache boolean DEFAULT false NOT NULL
);
CREATE TABLE public.deltas (
    job_id text NOT NULL COLLATE pg_catalog."C",
    number integer NOT NULL,
    content text NOT NULL,
    checkpoint text NOT NULL
);
CREATE TABLE public.feeds (
    batch_id text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL,
    lines bigint NOT NULL,
    tokens bigint NOT NULL
);
CREATE TABLE public.file_chunks (
    file_id text NOT NULL COLLATE pg_catalog."C",
    number integer NOT NULL,
    content bytea NOT NULL
);
ALTER TABLE ONLY public.file_chunks ALTER COLUMN content SET STORAGE EXTERNAL;
CREATE TABLE public.files (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL,
    created_at double precision NOT NULL,
    idempotency_key text,
    fingerprint text,
    expires_at double precision,
    size bigint,
    batch_id text COLLATE pg_catalog."C",
    is_errors boolean NOT NULL,
    filename text NOT NULL,
    min_lines bigint
);
CREATE TABLE public.jobs (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL,
    created_at double precision NOT NULL,
    idempotency_key text,
    fingerprint text,
    endpoint text NOT NULL,
    model text NOT NULL,
    priority smallint,
    status text NOT NULL,
    attempts integer NOT NULL,
    worker_id text COLLATE pg_catalog."C",
    expires_at double precision,
    dispatched_at double precision,
    message_id text COLLATE pg_catalog."C",
    started_at double precision,
    finished_at double precision,
    batch_id text COLLATE pg_catalog."C",
    end_number integer,
    custom_id text COLLATE pg_catalog."C",
    webhook_url text,
    metadata text NOT NULL,
    error text,
    result text,
    body text NOT NULL,
    crashes integer DEFAULT 0 NOT NULL,
    checkpoint text,
    tokens integer DEFAULT 256 NOT NULL,
    prefix text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    place double precision,
    tier smallint,
    fallback_at double precision,
    fallback text,
    digest text COLLATE pg_catalog."C",
    revision text,
    twin_id text COLLATE pg_catalog."C"
);
CREATE TABLE public.journal (
    id bigint NOT NULL,
    ended text NOT NULL,
    totals text NOT NULL
);
CREATE SEQUENCE public.journal_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.journal_id_seq OWNED BY public.journal.id;
CREATE TABLE public.leases (
    name text NOT NULL,
    holder text NOT NULL COLLATE pg_catalog."C",
    expires_at double precision NOT NULL
);
CREATE TABLE public.models (
    name text NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.pauses (
    model text NOT NULL,
    priority smallint NOT NULL
);
CREATE TABLE public.survey (
    id integer NOT NULL,
    totals text NOT NULL,
    findings text NOT NULL,
    scalers text NOT NULL
);
CREATE TABLE public.tenants (
    name text NOT NULL,
    webhook_secret text NOT NULL,
    weight double precision DEFAULT '1'::double precision NOT NULL,
    max_running integer,
    reserved_slots integer DEFAULT 0 NOT NULL,
    requests_per_minute double precision,
    max_priority smallint DEFAULT '0'::smallint NOT NULL,
    paid_until double precision DEFAULT '0'::double precision NOT NULL
);
CREATE TABLE public.webhook_deliveries (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL,
    created_at double precision NOT NULL,
    event_id text NOT NULL COLLATE pg_catalog."C",
    event_type text NOT NULL,
    subject_id text NOT NULL COLLATE pg_catalog."C",
    endpoint_id text COLLATE pg_catalog."C",
    url text NOT NULL,
    receiver text NOT NULL COLLATE pg_catalog."C",
    status text NOT NULL,
    failures integer NOT NULL,
    due_at double precision,
    leased_until double precision,
    finished_at double precision,
    attempts text NOT NULL
);
CREATE TABLE public.webhook_endpoints (
    id text NOT NULL COLLATE pg_catalog."C",
    tenant text NOT NULL,
    created_at double precision NOT NULL,
    idempotency_key text,
    fingerprint text,
    updated_at double precision NOT NULL,
    enabled boolean NOT NULL,
    name text NOT NULL,
    url text NOT NULL,
    event_types text NOT NULL,
    secret text NOT NULL,
    old_secret text,
    old_secret_expires_at double precision
);
CREATE TABLE public.workers (
    id text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL,
    slots integer NOT NULL,
    expires_at double precision NOT NULL,
    revision text DEFAULT ''::text NOT NULL,
    rate double precision DEFAULT '0'::double precision NOT NULL,
    recent_rates text,
    kv_use double precision DEFAULT '0'::double precision NOT NULL
);
ALTER TABLE ONLY public.journal ALTER COLUMN id SET DEFAULT nextval('public.journal_id_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('0007');
INSERT INTO public.api_keys VALUES ('key_18f5b49df4efaf1e1b033ec4e15c9b52', '375bac00897ff62460729b31b5443d4f171392ec3f8cb0d45ae1ded9d0449ec5', '...3e89', 'default', true, 1798542216.718649, NULL);
INSERT INTO public.api_keys VALUES ('key_18f5b49eb9c626ec2eed746988df256e', 'f673e53ec7a847fecae350d1a3725f1e1254cd53adf2bc2b67f3a2c937531bd7', '...7f73', 'acme', false, 1798542220.027703, NULL);
INSERT INTO public.api_keys VALUES ('key_18f5b49f648817b7a8d9c03ecdf38106', '680cf5bcdafd89c60561a2e1f31069fe5b3e5aecde76a449df7953971b336983', '...5858', 'acme', false, 1798542222.89317, 1798542226.125429);
INSERT INTO public.batches VALUES ('batch_18f5b4a86f11348baec849c9ec5661f9', 'default', 1798542261.729858, '200651a8b2d5912f692db89468a7d47d86a3ed6844f48f1b15f2be1d9c9a7e5e', '44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a ''batch_18f5b4a81a81d0c8f89965d091d3d79a''', '/v1/chat/completions', 'file-18f5b4a8173d3846e8a1ed33c0fa584b', 'batch_18f5b4a81a81d0c8f89965d091d3d79a', NULL, 'tiny', NULL, 2, 'completed', '24h', 1798628661.729858, 1798542261.887761, NULL, 1798542261.896232, NULL, NULL, 77, 2, 0, 1, 0, 1, 0, 459, 0, 0, 0, NULL, 'file-18f5b4a8799a742bd978cd625592b5d3', NULL, NULL, '[]', '{"purpose":"recording"}', 1798542261.729858, false, false);
INSERT INTO public.batches VALUES ('batch_18f5b4a81a81d0c8f89965d091d3d79a', 'default', 1798542260.305672, NULL, NULL, '/v1/chat/completions', 'file-18f5b4a8173d3846e8a1ed33c0fa584b', NULL, NULL, 'tiny', 'tiny', 2, 'completed', '24h', 1798628660.305672, 1798542260.405033, NULL, 1798542260.639656, NULL, NULL, 300, 2, 0, 2, 1, 1, 576, 459, 12, 0, 8, 'file-18f5b4a82e8429380da574c68f1d7c53', 'file-18f5b4a82ed3f418443087ab6fa1d7a5', NULL, NULL, '[]', '{"purpose":"recording"}', 1798542260.305672, false, false);
INSERT INTO public.batches VALUES ('batch_18f5b4a833cd1281322bc784583309cf', 'default', 1798542260.723228, NULL, NULL, '/v1/chat/completions', 'file-18f5b4a831a53498acc74762fcd03952', NULL, NULL, 'tiny', NULL, 2, 'failed', '24h', 1798628660.723228, NULL, NULL, 1798542260.777621, NULL, NULL, 23, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, NULL, NULL, '[{"code":"invalid_json_line","message":"The line is not JSON: Expecting value at column 1. The file must hold one JSON object a line, in UTF-8.","param":null,"line":1}]', '{"purpose":"recording"}', 1798542260.723228, false, false);
INSERT INTO public.batches VALUES ('batch_18f5b4a887487382160ae452ebd25418', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'file-18f5b4a883d18cbd3ff97091b83a267a', NULL, NULL, 'tiny', 'tiny', 2, 'in_progress', '24h', 1798628662.125445, 1798542262.284252, NULL, NULL, 1798628662.125445, NULL, 1101, 7, 0, 7, 2, 1, 1158, 459, 30, 0, 16, NULL, NULL, NULL, NULL, '[]', '{"purpose":"recording"}', 1798542262.125445, false, false);
INSERT INTO public.deltas VALUES ('job_18f5b4a7d2e987ea1c0e71aa0ce8eeb8', 1, '{"index":0,"delta":{"role":"assistant","content":"z"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",5705615569253839954,[[0,[91],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a7d2e987ea1c0e71aa0ce8eeb8', 2, '{"index":0,"delta":{"content":"o"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",5705615569253839954,[[0,[80],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a7d2e987ea1c0e71aa0ce8eeb8', 3, '{"index":0,"delta":{"content":"h"},"logprobs":null,"finish_reason":"length"}', '["fp_2105ba4a4aabb117",5705615569253839954,[[0,[73],[],"length"]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 1, '{"index":0,"delta":{"role":"assistant","content":"h"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[73],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 2, '{"index":0,"delta":{"content":"z"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[91],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 3, '{"index":0,"delta":{"content":"g"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[72],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 4, '{"index":0,"delta":{"content":"z"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[91],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 5, '{"index":0,"delta":{"content":"h"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[73],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 6, '{"index":0,"delta":{"content":"z"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[91],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 7, '{"index":0,"delta":{"content":"c"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[68],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 8, '{"index":0,"delta":{"content":"s"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[84],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 9, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[78],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 10, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[78],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 11, '{"index":0,"delta":{"content":"d"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[69],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 12, '{"index":0,"delta":{"content":"h"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[73],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 13, '{"index":0,"delta":{"content":"m"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[78],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 14, '{"index":0,"delta":{"content":"d"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[69],[],null]]]');
INSERT INTO public.deltas VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 15, '{"index":0,"delta":{"content":"d"},"logprobs":null,"finish_reason":null}', '["fp_2105ba4a4aabb117",6722117866651161668,[[0,[69],[],null]]]');
INSERT INTO public.feeds VALUES ('batch_18f5b4a887487382160ae452ebd25418', 'tiny', 4, 332);
INSERT INTO public.file_chunks VALUES ('file-18f5b4a8173d3846e8a1ed33c0fa584b', 0, '\x7b22637573746f6d5f6964223a2022676f6f64222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022476f6f64227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a20387d7d0a7b22637573746f6d5f6964223a202272656675736564222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022486f74227d5d2c202274656d7065726174757265223a20392c20226d61785f746f6b656e73223a20387d7d0a');
INSERT INTO public.file_chunks VALUES ('file-18f5b4a831a53498acc74762fcd03952', 0, '\x54686973206c696e65206973206e6f74204a534f4e2e0a');
INSERT INTO public.file_chunks VALUES ('file-18f5b4a883d18cbd3ff97091b83a267a', 0, '\x7b22637573746f6d5f6964223a202273686f72742d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202253686f72742030227d5d2c202274656d7065726174757265223a20312c20226d61785f746f6b656e73223a20382c2022746f705f6b223a20337d7d0a7b22637573746f6d5f6964223a202273686f72742d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202253686f72742031227d5d2c202274656d7065726174757265223a20312c20226d61785f746f6b656e73223a20382c2022746f705f6b223a20337d7d0a7b22637573746f6d5f6964223a20226c6f6e672d30222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672030227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d31222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672031227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d32222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672032227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a20226c6f6e672d33222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a20224c6f6e672033227d5d2c202274656d7065726174757265223a20302c20226d61785f746f6b656e73223a2038307d7d0a7b22637573746f6d5f6964223a202272656675736564222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022486f74227d5d2c202274656d7065726174757265223a20392c20226d61785f746f6b656e73223a20387d7d0a');
INSERT INTO public.files VALUES ('file-18f5b4a8173d3846e8a1ed33c0fa584b', 'default', 1798542260.247029, NULL, NULL, 1798628660.247029, 300, NULL, false, '"in.jsonl"', 2);
INSERT INTO public.files VALUES ('file-18f5b4a82e8429380da574c68f1d7c53', 'default', 1798542260.635644, NULL, NULL, NULL, 576, 'batch_18f5b4a81a81d0c8f89965d091d3d79a', false, '"batch_18f5b4a81a81d0c8f89965d091d3d79a_output.jsonl"', NULL);
INSERT INTO public.files VALUES ('file-18f5b4a82ed3f418443087ab6fa1d7a5', 'default', 1798542260.637988, NULL, NULL, NULL, 459, 'batch_18f5b4a81a81d0c8f89965d091d3d79a', true, '"batch_18f5b4a81a81d0c8f89965d091d3d79a_error.jsonl"', NULL);
INSERT INTO public.files VALUES ('file-18f5b4a831a53498acc74762fcd03952', 'default', 1798542260.690527, NULL, NULL, 1798628660.690527, 23, NULL, false, '"in.jsonl"', 0);
INSERT INTO public.files VALUES ('file-18f5b4a8799a742bd978cd625592b5d3', 'default', 1798542261.892653, NULL, NULL, NULL, 459, 'batch_18f5b4a86f11348baec849c9ec5661f9', true, '"batch_18f5b4a86f11348baec849c9ec5661f9_error.jsonl"', NULL);
INSERT INTO public.files VALUES ('file-18f5b4a883d18cbd3ff97091b83a267a', 'default', 1798542262.072873, NULL, NULL, 1798628662.072873, 1101, NULL, false, '"in.jsonl"', 7);
INSERT INTO public.jobs VALUES ('job_18f5b4a7bd408dbd5470a9b1f8cca144', 'default', 1798542258.738722, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a7bd408dbd5470a9b1f8cca144', 1798542258.854931, 1798542258.973323, NULL, NULL, NULL, 'http://receiver.invalid/hook', '{"text":"it''s \u00e9 \ud83c\udf0a \u0000 \\","nested":[1,{"a":null}]}', NULL, '{"id":"chatcmpl-18f5b4a7bd408dbd5470a9b1f8cca144","object":"chat.completion","created":1798542258,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"hyomnmnn","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":13,"completion_tokens":8,"total_tokens":21,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Hello"}],"temperature":0,"max_tokens":8}', 0, NULL, 10, '', 1798542258.738722, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a7d2e987ea1c0e71aa0ce8eeb8', 'default', 1798542259.105158, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a7d2e987ea1c0e71aa0ce8eeb8', 1798542259.253239, 1798542259.336026, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4a7d2e987ea1c0e71aa0ce8eeb8","object":"chat.completion","created":1798542259,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"zoh","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":14,"completion_tokens":3,"total_tokens":17,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Stream"}],"temperature":0,"max_tokens":3,"stream":true}', 0, NULL, 6, '', 1798542259.105158, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a7e4dbc72ef48684fb617af624', 'default', 1798542259.400824, NULL, NULL, '/v1/responses', 'tiny', 1, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a7e4dbc72ef48684fb617af624', 1798542259.463188, 1798542259.646726, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"resp_18f5b4a7e4dbc72ef48684fb617af624","object":"response","model":"tiny","status":"incomplete","background":false,"error":null,"incomplete_details":{"reason":"max_output_tokens"},"instructions":null,"max_output_tokens":16,"metadata":{},"output":[{"id":"msg_18f5b4a7e4dbc72ef48684fb617af624","type":"message","role":"assistant","status":"incomplete","content":[{"type":"output_text","text":"ahonmnanggzqnmzw","annotations":[],"logprobs":[]}]}],"parallel_tool_calls":false,"temperature":1.0,"top_p":null,"text":{"format":{"type":"text"}},"tool_choice":"none","tools":[],"usage":{"input_tokens":15,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":16,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":31},"created_at":1798542259}', '{"input":"Respond","max_output_tokens":16,"temperature":1,"top_k":3}', 0, NULL, 19, '', 1798542259.400824, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a7fa7cb70bc6279352629f455c', 'default', 1798542259.767002, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'failed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a7fa7cb70bc6279352629f455c', 1798542259.84136, 1798542259.865128, NULL, NULL, NULL, NULL, '{}', '{"code":"context_length_exceeded","message":"The prompt has 528 tokens, and the context holds 512 including the answer."}', NULL, '{"messages":[{"role":"user","content":"xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx"}],"temperature":0,"max_tokens":8}', 0, NULL, 139, '110112b590b468ed2c', 1798542259.767002, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a8046064a273d240cefcddc406', 'default', 1798542259.930002, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a8046064a273d240cefcddc406', 1798542259.982743, 1798542260.063858, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4a8046064a273d240cefcddc406","object":"chat.completion","created":1798542260,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"zmmmrzmm","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":13,"completion_tokens":8,"total_tokens":21,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Cache"}],"temperature":0,"max_tokens":8}', 0, NULL, 10, '', 1798542259.930002, 2, NULL, NULL, '3364fc5fc77f39c12e9edcea0266a88e201d51974e5f470f6f68397ff90664ea', 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a8105220813becb51a0a2494e1', 'acme', 1798542260.12854, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a8105220813becb51a0a2494e1', 1798542260.158654, 1798542260.216904, NULL, NULL, NULL, NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4a8105220813becb51a0a2494e1","object":"chat.completion","created":1798542260,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"hoooooon","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":22,"completion_tokens":8,"total_tokens":30,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Another tenant"}],"temperature":0,"max_tokens":8}', 0, NULL, 13, '', 1798542260.12854, 1, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a81a81d0c8f89965d000000002', 'default', 1798542260.305672, NULL, NULL, '/v1/chat/completions', '', NULL, 'failed', 0, NULL, NULL, NULL, NULL, NULL, 1798542260.305672, 'batch_18f5b4a81a81d0c8f89965d091d3d79a', 1, '"refused"', NULL, '{}', '{"code":"invalid_value","message":"body.temperature: Input should be less than or equal to 2.","param":"body.temperature"}', NULL, '{"messages":[{"role":"user","content":"Hot"}],"temperature":9,"max_tokens":8}', 0, NULL, 0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a84376df9b1ad7db633b0b765f', 'default', 1798542260.991049, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'expired', 0, NULL, 1798542261.091049, NULL, NULL, NULL, 1798542261.580143, NULL, NULL, NULL, NULL, '{}', '{"code":"expired","message":"The job did not start within its expires_in."}', NULL, '{"messages":[{"role":"user","content":"Expire"}],"temperature":0,"max_tokens":8}', 0, NULL, 11, '', 1798542260.991049, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a81a81d0c8f89965d000000001', 'default', 1798542260.305672, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a81a81d0c8f89965d000000001', 1798542260.518984, 1798542260.6296, 'batch_18f5b4a81a81d0c8f89965d091d3d79a', 2, '"good"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4a81a81d0c8f89965d000000001","object":"chat.completion","created":1798542260,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"hznnmnmn","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":12,"completion_tokens":8,"total_tokens":20,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Good"}],"temperature":0,"max_tokens":8}', 0, NULL, 10, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a86a527baa47db6b4ffbc9258a', 'default', 1798542261.648534, '200651a8b2d5912f692db89468a7d47d86a3ed6844f48f1b15f2be1d9c9a7e5e', 'bea31058657c5717f9b8844c9963adf74c12ac84b3b026f93a88127faaf3b914', '/v1/chat/completions', 'tiny', 2, 'cancelled', 0, NULL, 1798628661.648534, NULL, NULL, NULL, 1798542261.800022, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Cancel"}],"temperature":0,"max_tokens":8,"user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false}', 0, NULL, 11, '', 1798542261.648534, 3, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a86f11348baec849c900000002', 'default', 1798542261.729858, NULL, NULL, '/v1/chat/completions', '', NULL, 'failed', 0, NULL, NULL, NULL, NULL, NULL, 1798542261.729858, 'batch_18f5b4a86f11348baec849c9ec5661f9', 1, '"refused"', NULL, '{}', '{"code":"invalid_value","message":"body.temperature: Input should be less than or equal to 2.","param":"body.temperature"}', NULL, '{"messages":[{"role":"user","content":"Hot"}],"temperature":9,"max_tokens":8}', 0, NULL, 0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a87dc10ce736c4b4fff8d7ef1f', 'default', 1798542261.965561, NULL, NULL, '/v1/completions', 'tiny', 0, 'in_progress', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a87dc10ce736c4b4fff8d7ef1f', 1798542262.48254, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"prompt":"Half","n":2,"logprobs":0,"temperature":1,"top_k":3,"max_tokens":80}', 0, '["fp_2105ba4a4aabb117",5588095051748622550,[[0,[68,70,86,74,86,74,68,70,74,86,67,78,88,84,86,84,86],[[-3.3048038482666016,[]],[-3.700563430786133,[]],[-3.5289361476898193,[]],[-4.092201232910156,[]],[-2.939197301864624,[]],[-3.5551674365997314,[]],[-3.752164840698242,[]],[-3.2817978858947754,[]],[-3.820197582244873,[]],[-2.715404987335205,[]],[-4.066061973571777,[]],[-3.79056978225708,[]],[-3.4607839584350586,[]],[-3.7943034172058105,[]],[-4.006220817565918,[]],[-3.374154806137085,[]],[-3.6749260425567627,[]]],null],[1,[86,84,86,84,86,84,86,86,84,84,84,84,84,84,84,84,88],[[-3.480750560760498,[]],[-2.9323337078094482,[]],[-3.467555046081543,[]],[-2.918919563293457,[]],[-3.239832639694214,[]],[-3.148106575012207,[]],[-2.7669875621795654,[]],[-3.9342713356018066,[]],[-3.084733009338379,[]],[-2.8259143829345703,[]],[-2.820133924484253,[]],[-2.8875982761383057,[]],[-3.04136061668396,[]],[-3.219451665878296,[]],[-3.549504041671753,[]],[-3.73539400100708,[]],[-3.9210877418518066,[]]],null]]]', 161, '', 1798542261.965561, 0, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a9aae244cf679a29dfab48a167', 'default', 1798542267.017828, NULL, NULL, '/v1/chat/completions', 'tiny', 2, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Sample"}],"temperature":1,"max_tokens":8,"seed":7,"frequency_penalty":0.5,"stop":"never","top_k":3}', 0, NULL, 11, '', 1798542267.017828, 3, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000007', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', '', NULL, 'failed', 0, NULL, NULL, NULL, NULL, NULL, 1798542262.125445, 'batch_18f5b4a887487382160ae452ebd25418', 1, '"refused"', NULL, '{}', '{"code":"invalid_value","message":"body.temperature: Input should be less than or equal to 2.","param":"body.temperature"}', NULL, '{"messages":[{"role":"user","content":"Hot"}],"temperature":9,"max_tokens":8}', 0, NULL, 0, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000003', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'in_progress', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a887487382160ae45200000003', 1798542265.716509, NULL, 'batch_18f5b4a887487382160ae452ebd25418', NULL, '"long-0"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 0"}],"temperature":0,"max_tokens":80}', 0, '["fp_2105ba4a4aabb117",7802501922374855191,[[0,[73],[],null]]]', 83, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a880a2a7932779914dc3d87c20', 'default', 1798542262.016971, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'in_progress', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a880a2a7932779914dc3d87c20', 1798542262.545177, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Half"}],"temperature":1,"max_tokens":80,"stream":true,"top_k":3}', 0, '["fp_2105ba4a4aabb117",6722117866651161668,[]]', 82, '', 1798542262.016971, 2, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000004', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'in_progress', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a887487382160ae45200000004', 1798542266.69318, NULL, 'batch_18f5b4a887487382160ae452ebd25418', NULL, '"long-1"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 1"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000006', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, NULL, 'job_18f5b4a887487382160ae45200000006', NULL, NULL, 'batch_18f5b4a887487382160ae452ebd25418', NULL, '"long-3"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 3"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000005', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'queued', 0, NULL, NULL, NULL, 'job_18f5b4a887487382160ae45200000005', NULL, NULL, 'batch_18f5b4a887487382160ae452ebd25418', NULL, '"long-2"', NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Long 2"}],"temperature":0,"max_tokens":80}', 0, NULL, 83, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a9b3367e19c49e211739bc9c16', 'default', 1798542267.156645, NULL, NULL, '/v1/responses', 'tiny', 1, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"input":"Later","temperature":0,"max_output_tokens":16,"tools":[],"include":[],"tool_choice":"auto","truncation":"disabled","user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false}', 0, NULL, 18, '', 1798542267.156645, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a9b8e37cd6f6de172a8b3b1188', 'default', 1798542267.255663, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'cancelled', 0, NULL, NULL, NULL, NULL, NULL, 1798542267.296487, NULL, NULL, NULL, 'http://receiver.invalid/hook', '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Notify"}],"temperature":0,"max_tokens":8}', 0, NULL, 11, '', 1798542267.255663, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000002', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a887487382160ae45200000002', 1798542262.945818, 1798542266.648345, 'batch_18f5b4a887487382160ae452ebd25418', 3, '"short-1"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4a887487382160ae45200000002","object":"chat.completion","created":1798542266,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"ohojnmmm","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":15,"completion_tokens":8,"total_tokens":23,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Short 1"}],"temperature":1,"max_tokens":8,"top_k":3}', 0, NULL, 11, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a9ad41aac20652a0e3aea5ac46', 'default', 1798542267.056769, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Choose"}],"temperature":0,"max_tokens":8,"choice":["yes","no"]}', 0, NULL, 11, '', 1798542267.056769, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a887487382160ae45200000001', 'default', 1798542262.125445, NULL, NULL, '/v1/chat/completions', 'tiny', NULL, 'completed', 1, 'worker_18f5b4a4306076fe485cd4b09e86602c', NULL, NULL, 'job_18f5b4a887487382160ae45200000001', 1798542262.563833, 1798542265.683357, 'batch_18f5b4a887487382160ae452ebd25418', 2, '"short-0"', NULL, '{}', NULL, '{"id":"chatcmpl-18f5b4a887487382160ae45200000001","object":"chat.completion","created":1798542265,"model":"tiny","system_fingerprint":"fp_2105ba4a4aabb117","choices":[{"index":0,"message":{"role":"assistant","content":"zomzhyzh","refusal":null},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":15,"completion_tokens":8,"total_tokens":23,"prompt_tokens_details":{"cached_tokens":0}}}', '{"messages":[{"role":"user","content":"Short 0"}],"temperature":1,"max_tokens":8,"top_k":3}', 0, NULL, 11, '', NULL, 3, NULL, NULL, NULL, 'fp_2105ba4a4aabb117 512 None', NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a9a7af41caf40e1aedc1cf0f78', 'default', 1798542266.971946, NULL, NULL, '/v1/chat/completions', 'tiny', 1, 'queued', 0, NULL, 1798628666.971946, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"messages":[{"role":"user","content":"Wait"}],"temperature":0,"max_tokens":8,"user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false,"prediction":{},"modalities":["text"],"response_format":{"type":"text"}}', 0, NULL, 10, '', 1798542266.971946, 2, NULL, NULL, 'fad084d39224aced5cb7086cbed37855bce5e6d889864f53df52a0af6cb3173c', NULL, NULL);
INSERT INTO public.jobs VALUES ('job_18f5b4a9afec95f8791bd5e25a21c532', 'default', 1798542267.107731, NULL, NULL, '/v1/completions', 'tiny', 1, 'queued', 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{}', NULL, NULL, '{"prompt":"Text","temperature":0,"best_of":1,"suffix":"","echo":false,"user":"u","store":true,"metadata":{"a":"b"},"service_tier":"auto","safety_identifier":"s","parallel_tool_calls":true,"prompt_cache_key":"k","prompt_cache_retention":"24h","prompt_cache_options":{},"n":1,"stream":false}', 0, NULL, 257, '', 1798542267.107731, 2, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.leases VALUES ('dispatcher', 'holder_18f5b4a37f4a515659c976f7fb79f917', 1798542279.696211);
INSERT INTO public.leases VALUES ('observer', 'holder_18f5b4a37f4b0fe49393b33d6ce0d6f5', 1798542283.761297);
INSERT INTO public.models VALUES ('tiny', 1798542239.915774);
INSERT INTO public.pauses VALUES ('tiny', 0);
INSERT INTO public.pauses VALUES ('tiny', 1);
INSERT INTO public.pauses VALUES ('tiny', 2);
INSERT INTO public.survey VALUES (1, '[["jobs_ended",-1,"tiny","normal","completed",5],["jobs_against_target",-1,"tiny","normal","met",5],["queue_delay_seconds",-1,"tiny","normal",0.48386669158935547],["queue_delay_seconds",2,"tiny","normal",2],["job_duration_seconds",-1,"tiny","normal",0.908165454864502],["job_duration_seconds",2,"tiny","normal",4],["prompt_tokens",-1,"tiny",119],["cached_tokens",-1,"tiny",0],["output_tokens",-1,"tiny",67],["time_to_first_token_seconds",-1,"tiny","normal",0.47609204413925],["time_to_first_token_seconds",2,"tiny","normal",2],["time_per_output_token_seconds",-1,"tiny","normal",0.05206812324765906],["time_per_output_token_seconds",3,"tiny","normal",2],["queue_delay_seconds",1,"tiny","normal",3],["time_to_first_token_seconds",1,"tiny","normal",2],["time_per_output_token_seconds",2,"tiny","normal",3],["jobs_ended",-1,"tiny","normal","failed",1],["queue_delay_seconds",0,"tiny","normal",1],["job_duration_seconds",1,"tiny","normal",1],["time_to_first_token_seconds",0,"tiny","normal",1],["jobs_ended",-1,"tiny","low","completed",3],["queue_delay_seconds",-1,"tiny","low",1.4720733165740967],["queue_delay_seconds",2,"tiny","low",1],["job_duration_seconds",-1,"tiny","low",8.373701333999634],["job_duration_seconds",3,"tiny","low",1],["time_to_first_token_seconds",-1,"tiny","low",4.841670808574236],["time_to_first_token_seconds",2,"tiny","low",1],["time_per_output_token_seconds",-1,"tiny","low",0.49491027514285896],["time_per_output_token_seconds",3,"tiny","low",1],["jobs_ended",-1,"tiny","normal","expired",1],["jobs_against_target",-1,"tiny","normal","missed",1],["jobs_ended",-1,"tiny","low","cancelled",1],["cold_start_seconds",-1,"tiny",14.240041288999919],["cold_start_seconds",8,"tiny",1],["webhook_tries",-1,"delivered",1],["webhook_lag_seconds",-1,0.21596860885620117],["webhook_lag_seconds",2,1],["step_sequences",-1,"tiny",126],["step_sequences",0,"tiny",51],["engine_tokens",-1,"tiny",258],["preemptions",-1,"tiny",0],["jobs_ended",-1,"","low","failed",3],["step_sequences",1,"tiny",1],["step_sequences",2,"tiny",5],["queue_delay_seconds",3,"tiny","low",1],["job_duration_seconds",6,"tiny","low",2],["time_to_first_token_seconds",5,"tiny","low",1],["time_per_output_token_seconds",6,"tiny","low",2],["queue_delay_seconds",4,"tiny","low",1],["time_to_first_token_seconds",6,"tiny","low",1],["step_sequences",3,"tiny",11],["jobs_ended",-1,"tiny","normal","cancelled",1],["webhook_tries",-1,"failed",2]]', '{"object":"list","as_of":1798542268.803047,"data":[{"model":"tiny","priority":"high","paused":false,"depth":0,"tokens":0,"running":1,"oldest_seconds":0.0,"drain_rate":0.0,"p50_seconds":null,"p95_seconds":null,"target_seconds":30.0},{"model":"tiny","priority":"normal","paused":false,"depth":4,"tokens":296,"running":1,"oldest_seconds":1.8311009407043457,"drain_rate":0.1997061057225584,"p50_seconds":0.22969889640808105,"p95_seconds":0.23519682884216309,"target_seconds":300.0},{"model":"tiny","priority":"low","paused":false,"depth":3,"tokens":177,"running":2,"oldest_seconds":6.677602052688599,"drain_rate":0.11982366343353504,"p50_seconds":3.546457052230835,"p95_seconds":4.514865159988403,"target_seconds":3600.0}],"models":[{"model":"tiny","workers":1,"desired_workers":1,"kv_use":0.0068359375,"tokens_per_second":19.90461497976486,"worker_rate":235.87449651322535}]}', '{"tiny":{"at":1798542268.803047,"desired":1,"rate":235.87449651322535,"unfinished":[161,378,11],"arrivals":[2.336339533298486,9.056221954598755,0.18015876217836624],"earlier_arrivals":[0.028621975644140818,0.06286574805351464,0.00042032771315189676],"wishes":[[1798542266.700807,1],[1798542268.803047,0]]}}');
INSERT INTO public.tenants VALUES ('default', 'whsec_c2lnbnMgYSByZWNvcmRlZCB3ZWJob29r', 1, NULL, 0, NULL, 0, 0);
INSERT INTO public.tenants VALUES ('acme', 'whsec_4geS+4JoeFfh8YGOZzZ8Nu2zqfMq0FLSYg2CmoHmyBw=', 2.5, 3, 1, 600, 1, 1798542260.225128);
INSERT INTO public.webhook_deliveries VALUES ('whd_18f5b4a7cc36fc667bf3fe4747ceac09', 'default', 1798542258.984822, 'evt_18f5b4a7cc368b4c729c31b41efaa8e3', 'job.completed', 'job_18f5b4a7bd408dbd5470a9b1f8cca144', NULL, 'http://receiver.invalid/hook', 'default receiver.invalid', 'delivered', 0, NULL, NULL, 1798542259.210252, '[{"at":1798542259.2007067,"status_code":204,"error":null}]');
INSERT INTO public.webhook_deliveries VALUES ('whd_18f5b4a9bbf22ac6db2844d393c0fc70', 'default', 1798542267.303921, 'evt_18f5b4a9bbf1b95288cdc5c1eeaaded9', 'job.cancelled', 'job_18f5b4a9b8e37cd6f6de172a8b3b1188', NULL, 'http://receiver.invalid/hook', 'default receiver.invalid', 'pending', 1, 1798542271.8206515, NULL, NULL, '[{"at":1798542267.4481108,"status_code":503,"error":null}]');
INSERT INTO public.webhook_deliveries VALUES ('whd_18f5b4a9bbf21916252fa6a7c042280d', 'default', 1798542267.303804, 'evt_18f5b4a9bbf1b95288cdc5c1eeaaded9', 'job.cancelled', 'job_18f5b4a9b8e37cd6f6de172a8b3b1188', 'whe_18f5b4a9b58ff22bfac8ae0d94931b53', 'http://receiver.invalid/endpoint', 'whe_18f5b4a9b58ff22bfac8ae0d94931b53', 'pending', 1, 1798542273.4510167, NULL, NULL, '[{"at":1798542267.4604821,"status_code":503,"error":null}]');
INSERT INTO public.webhook_endpoints VALUES ('whe_18f5b4a9b58ff22bfac8ae0d94931b53', 'default', 1798542267.197267, NULL, NULL, 1798542267.225038, true, '"cancellations"', 'http://receiver.invalid/endpoint', '["job.cancelled"]', 'whsec_7qUiT31IOsvJVj4fCS87ueN2SSOMKb3gaTHe3fMKugQ=', 'whsec_z+Xx/ilQOtcBeHg9p/5B/ZnRWV039N0cemgOOdMYqi8=', 1798628667.225038);
INSERT INTO public.workers VALUES ('worker_18f5b4a4306076fe485cd4b09e86602c', 'tiny', 5, 1798542281.842087, 'fp_2105ba4a4aabb117 512 None', 34.798630579537985, '[1.4638787489981866,0.8903585139173419,3.6032368553841585,3.040354992687575]', 0.0068359375);
SELECT pg_catalog.setval('public.journal_id_seq', 25, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_digest_key UNIQUE (digest);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.deltas
    ADD CONSTRAINT deltas_pkey PRIMARY KEY (job_id, number);
ALTER TABLE ONLY public.feeds
    ADD CONSTRAINT feeds_pkey PRIMARY KEY (batch_id, model);
ALTER TABLE ONLY public.file_chunks
    ADD CONSTRAINT file_chunks_pkey PRIMARY KEY (file_id, number);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.journal
    ADD CONSTRAINT journal_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT models_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.pauses
    ADD CONSTRAINT pauses_pkey PRIMARY KEY (model, priority);
ALTER TABLE ONLY public.survey
    ADD CONSTRAINT survey_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.tenants
    ADD CONSTRAINT tenants_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.webhook_deliveries
    ADD CONSTRAINT webhook_deliveries_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.webhook_endpoints
    ADD CONSTRAINT webhook_endpoints_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE UNIQUE INDEX batches_by_key ON public.batches USING btree (tenant, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX batches_by_tenant ON public.batches USING btree (tenant, id);
CREATE INDEX batches_due ON public.batches USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX batches_ended ON public.batches USING btree (finished_at) WHERE (finished_at IS NOT NULL);
CREATE INDEX deliveries_by_status ON public.webhook_deliveries USING btree (tenant, status, id);
CREATE INDEX deliveries_by_tenant ON public.webhook_deliveries USING btree (tenant, id);
CREATE INDEX deliveries_due ON public.webhook_deliveries USING btree (receiver, due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX deliveries_ended ON public.webhook_deliveries USING btree (finished_at) WHERE (finished_at IS NOT NULL);
CREATE INDEX deliveries_leased ON public.webhook_deliveries USING btree (leased_until) WHERE (leased_until IS NOT NULL);
CREATE INDEX files_by_age ON public.files USING btree (created_at);
CREATE UNIQUE INDEX files_by_key ON public.files USING btree (tenant, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX files_by_tenant ON public.files USING btree (tenant, id);
CREATE INDEX files_expiring ON public.files USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX jobs_by_deadline ON public.jobs USING btree (model, priority, tenant, expires_at, id, tokens) WHERE ((status = 'queued'::text) AND (dispatched_at IS NULL) AND (batch_id IS NULL) AND (expires_at IS NOT NULL));
CREATE INDEX jobs_by_digest ON public.jobs USING btree (digest, revision) WHERE ((digest IS NOT NULL) AND (message_id IS NOT NULL));
CREATE UNIQUE INDEX jobs_by_key ON public.jobs USING btree (tenant, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX jobs_by_prefix ON public.jobs USING btree (model, priority, tenant, prefix, place) WHERE ((status = 'queued'::text) AND (dispatched_at IS NULL) AND (batch_id IS NULL) AND (prefix <> ''::text));
CREATE INDEX jobs_by_status ON public.jobs USING btree (tenant, status, id) WHERE (batch_id IS NULL);
CREATE INDEX jobs_by_tenant ON public.jobs USING btree (tenant, id) WHERE (batch_id IS NULL);
CREATE INDEX jobs_dispatched ON public.jobs USING btree (dispatched_at) WHERE ((status = 'queued'::text) AND (dispatched_at IS NOT NULL));
CREATE INDEX jobs_ended ON public.jobs USING btree (finished_at) WHERE ((batch_id IS NULL) AND (finished_at IS NOT NULL));
CREATE INDEX jobs_expiring ON public.jobs USING btree (expires_at) WHERE ((status = 'queued'::text) AND (expires_at IS NOT NULL));
CREATE INDEX jobs_falling_back ON public.jobs USING btree (fallback_at) WHERE ((status = 'queued'::text) AND (fallback_at IS NOT NULL));
CREATE INDEX jobs_running ON public.jobs USING btree (worker_id) WHERE (status = 'in_progress'::text);
CREATE INDEX jobs_waiting ON public.jobs USING btree (model, priority, tenant, place, id, tokens) WHERE ((status = 'queued'::text) AND (dispatched_at IS NULL) AND (batch_id IS NULL));
CREATE INDEX lines_ended ON public.jobs USING btree (batch_id, end_number) WHERE (end_number IS NOT NULL);
CREATE INDEX lines_parked ON public.jobs USING btree (twin_id) WHERE ((status = 'queued'::text) AND (twin_id IS NOT NULL));
CREATE INDEX lines_waiting ON public.jobs USING btree (batch_id, model, prefix, id) WHERE ((status = 'queued'::text) AND (dispatched_at IS NULL) AND (batch_id IS NOT NULL) AND (twin_id IS NULL));
CREATE UNIQUE INDEX webhook_endpoints_by_key ON public.webhook_endpoints USING btree (tenant, idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX webhook_endpoints_by_tenant ON public.webhook_endpoints USING btree (tenant, id);
