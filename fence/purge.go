package fence

import (
	"context"
	"database/sql"
	"fmt"
)

// purgeBatch is few enough rows that no call of Once waits long behind their deletion.
const purgeBatch = 1000

// Purge deletes the keys of [DB.Once] that have expired, and returns how many, also
// with an error. Call it now and then, from any number of processes.
func (f *DB) Purge(ctx context.Context) (deleted int64, err error) {
	if err := f.check(); err != nil {
		return 0, err
	}
	for {
		var n int64
		err := f.retry(ctx, func() error {
			return f.transact(ctx, sql.TxOptions{Isolation: f.dialect.latest}, func(tx *sql.Tx) error {
				result, err := tx.ExecContext(ctx, f.sql(f.dialect.purge), purgeBatch)
				if err != nil {
					return fmt.Errorf("fence: purge: %w", err)
				}
				n, err = result.RowsAffected()
				return err
			})
		})
		if err != nil {
			return deleted, err
		}
		if deleted += n; n < purgeBatch {
			return deleted, nil
		}
	}
}
