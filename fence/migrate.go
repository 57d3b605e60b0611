package fence

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
)

// Schema returns the statements that [DB.Migrate] runs, for a migration tool. Each
// does nothing if what it creates exists. Schema needs no database, so the *sql.DB
// may be nil. The folder "schema" of this package has the same SQL as files.
func (f *DB) Schema() ([]string, error) {
	if f.err != nil {
		return nil, f.err
	}
	var statements []string
	for statement := range strings.SplitSeq(f.dialect.schema, ";") {
		if statement = strings.TrimSpace(statement); statement != "" {
			statements = append(statements, f.sql(statement))
		}
	}
	return statements, nil
}

// Migrate creates the two tables, unless they exist. Any number of processes may
// call it at once. If the tables are there it only reads, so it waits for no
// transaction and needs no right to create.
func (f *DB) Migrate(ctx context.Context) error {
	if err := f.check(); err != nil {
		return err
	}
	if f.probeTables(ctx) == nil {
		return nil
	}
	statements, err := f.Schema()
	if err != nil {
		return err
	}
	if lock := f.dialect.migrateLock; lock != "" {
		statements = append([]string{lock}, statements...)
	}
	err = f.retry(ctx, func() error {
		return f.transact(ctx, sql.TxOptions{Isolation: f.dialect.latest}, func(tx *sql.Tx) error {
			for _, statement := range statements {
				if _, err := tx.ExecContext(ctx, statement); err != nil {
					return fmt.Errorf("fence: create the tables: %w", err)
				}
			}
			return nil
		})
	})
	if err != nil {
		return err
	}
	return f.retry(ctx, func() error { return f.probeTables(ctx) })
}

// probeTables also fails if another table has taken one of the names.
func (f *DB) probeTables(ctx context.Context) error {
	rows, err := f.db.QueryContext(ctx, f.sql(`SELECT t.name, t.token, t.write_token,
		r.name, r.expires, r.done, r.fingerprint, r.result FROM dlock_tokens t, dlock_results r WHERE 1 = 0`))
	if err == nil {
		err = rows.Close()
	}
	if err != nil {
		return fmt.Errorf("fence: cannot use the tables %q and %q: %w", f.prefix+"tokens", f.prefix+"results", err)
	}
	return nil
}
