CREATE TABLE IF NOT EXISTS dlock_tokens (
    name        BYTEA PRIMARY KEY,
    token       BIGINT NOT NULL,
    write_token BIGINT NOT NULL
);

CREATE TABLE IF NOT EXISTS dlock_results (
    name        BYTEA PRIMARY KEY,
    expires     BIGINT NOT NULL,
    done        BOOLEAN NOT NULL,
    fingerprint BYTEA,
    result      BYTEA
);

CREATE INDEX IF NOT EXISTS dlock_expiry ON dlock_results (expires);
