CREATE TABLE IF NOT EXISTS dlock_tokens (
    name        VARBINARY(1024) PRIMARY KEY,
    token       BIGINT NOT NULL,
    write_token BIGINT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS dlock_results (
    name        VARBINARY(1024) PRIMARY KEY,
    expires     BIGINT NOT NULL,
    done        BOOLEAN NOT NULL,
    fingerprint VARBINARY(32),
    result      LONGBLOB,
    INDEX (expires)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;
