BEGIN TRANSACTION;
CREATE TABLE agentroster_holds (
	id TEXT NOT NULL,
	time DATETIME NOT NULL,
	day TEXT NOT NULL,
	tenant TEXT,
	user_id TEXT,
	run_id TEXT,
	root_run_id TEXT,
	agent TEXT,
	version TEXT,
	releases TEXT,
	component TEXT,
	provider TEXT,
	model_id TEXT,
	input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	counts TEXT NOT NULL,
	cost TEXT,
	charged TEXT NOT NULL,
	estimated BOOLEAN NOT NULL,
	account TEXT NOT NULL,
	held_tokens BIGINT NOT NULL,
	held_usd TEXT NOT NULL,
	lease DOUBLE NOT NULL,
	expires DOUBLE NOT NULL,
	grace_ends DOUBLE,
	PRIMARY KEY (id)
);
INSERT INTO "agentroster_holds" VALUES('01a2cf6c06cf6dcffab05534e77cf7f5','2026-12-30 00:00:00.006000','2026-12-30','acme','bo','id-4','id-4',NULL,NULL,NULL,'model:priced','lab','priced',1,100,'{"input_tokens": 1, "output_tokens": 100}','0.001001','0.001001',1,'["acme"]',1114,'0.002014',0.1,1000000000.0,NULL);
CREATE TABLE agentroster_schema (
	version INTEGER NOT NULL
);
INSERT INTO "agentroster_schema" VALUES(1);
CREATE TABLE agentroster_totals (
	account TEXT NOT NULL,
	period TEXT NOT NULL,
	tokens BIGINT NOT NULL,
	usd TEXT NOT NULL,
	PRIMARY KEY (account, period)
)
 WITHOUT ROWID

;
INSERT INTO "agentroster_totals" VALUES('["acme", "ada"]','2026-12',1100,'0.252');
INSERT INTO "agentroster_totals" VALUES('["acme", "ada"]','2026-12-30',1100,'0.252');
INSERT INTO "agentroster_totals" VALUES('["acme"]','2026-12',1100,'0.252');
INSERT INTO "agentroster_totals" VALUES('["acme"]','2026-12-30',1100,'0.252');
INSERT INTO "agentroster_totals" VALUES('["initech", null]','2026-12',1100,'0.000000');
INSERT INTO "agentroster_totals" VALUES('["initech", null]','2026-12-30',1100,'0.000000');
INSERT INTO "agentroster_totals" VALUES('["initech"]','2026-12',1100,'0.000000');
INSERT INTO "agentroster_totals" VALUES('["initech"]','2026-12-30',1100,'0.000000');
CREATE TABLE agentroster_usage (
	id TEXT NOT NULL,
	time DATETIME NOT NULL,
	day TEXT NOT NULL,
	tenant TEXT,
	user_id TEXT,
	run_id TEXT,
	root_run_id TEXT,
	agent TEXT,
	version TEXT,
	releases TEXT,
	component TEXT,
	provider TEXT,
	model_id TEXT,
	input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	counts TEXT NOT NULL,
	cost TEXT,
	charged TEXT NOT NULL,
	estimated BOOLEAN NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "agentroster_usage" VALUES('01a2cf6c06a4588d508ebe4830c9afb0','2026-12-30 00:00:00.001000','2026-12-30','acme','ada','id-2','id-1','agent:support','2',NULL,'model:priced','lab','priced',1000,100,'{"input_tokens": 1000, "output_tokens": 100}','0.002','0.002',0);
INSERT INTO "agentroster_usage" VALUES('01a2cf6c06cb3a060b7ae20d9925e323','2026-12-30 00:00:00.002000','2026-12-30','acme','ada','id-1','id-1',NULL,NULL,NULL,'tool:search',NULL,NULL,0,0,'{}','0.25','0.25',0);
INSERT INTO "agentroster_usage" VALUES('01a2cf6c06ced551195de5a6b57668a9','2026-12-30 00:00:00.004000','2026-12-30','initech',NULL,'id-3','id-3',NULL,NULL,NULL,'model:unpriced','lab','unpriced',1000,100,'{"input_tokens": 1000, "output_tokens": 100}',NULL,'0.000000',0);
CREATE TABLE agentroster_warnings (
	account TEXT NOT NULL,
	period TEXT NOT NULL,
	budget TEXT NOT NULL,
	PRIMARY KEY (account, period, budget)
);
INSERT INTO "agentroster_warnings" VALUES('["acme"]','2026-12','0.3 usd');
CREATE INDEX agentroster_usage_by_tenant ON agentroster_usage (tenant, time);
CREATE INDEX agentroster_usage_by_time ON agentroster_usage (time);
CREATE INDEX ix_agentroster_holds_account ON agentroster_holds (account);
COMMIT;
