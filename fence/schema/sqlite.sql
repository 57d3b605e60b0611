CREATE TABLE IF NOT EXISTS dlock_tokens (
    name        BLOB NOT NULL PRIMARY KEY,
    token       INTEGER NOT NULL,
    write_token INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS dlock_results (
    name        BLOB NOT NULL PRIMARY KEY,
    expires     INTEGER NOT NULL,
    done        BOOLEAN NOT NULL,
    fingerprint BLOB,
    result      BLOB
);

CREATE INDEX IF NOT EXISTS dlock_expiry ON dlock_results (expires);
