package fence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/dlock/dlock/internal/outage"
)

// maxRuns bounds how often one call runs the caller's function. Without it, one that
// conflicts with itself through a second connection would run for ever.
const maxRuns = 100

// transact commits if fn returns nil. Otherwise it rolls back, also on a panic.
func (f *DB) transact(ctx context.Context, opts sql.TxOptions, fn func(*sql.Tx) error) error {
	tx, err := f.db.BeginTx(ctx, &opts)
	if err != nil {
		return fmt.Errorf("fence: begin: %w", err)
	}
	defer func() { _ = tx.Rollback() }() // if it fails, the connection and its transaction are gone
	if err := fn(tx); err != nil {
		return err
	}
	if err := tx.Commit(); err != nil {
		return fmt.Errorf("fence: commit: %w", err)
	}
	return nil
}

// retry repeats attempt while the database reports a conflict, until ctx ends. That
// is how one waits for a row on SQLite, and on PostgreSQL above READ COMMITTED.
func (f *DB) retry(ctx context.Context, attempt func() error) error {
	return f.retryWork(ctx, new(0), attempt)
}

// retryWork is retry for an attempt that counts in runs its calls of the caller's function.
func (f *DB) retryWork(ctx context.Context, runs *int, attempt func() error) error {
	for pauses := outage.Backoff(outage.Limit); ; {
		err := attempt()
		if err == nil {
			return nil
		}
		if *runs >= maxRuns || !f.dialect.conflict(err) || !outage.Sleep(ctx, pauses.NextBackOff()) {
			return withCause(ctx, err)
		}
	}
}

// withCause adds why ctx has ended, such as dlock.ErrLost. A driver says only that
// the context was canceled, or that the transaction is over.
func withCause(ctx context.Context, err error) error {
	for _, reason := range []error{ctx.Err(), context.Cause(ctx)} {
		if reason != nil && !errors.Is(err, reason) {
			err = fmt.Errorf("%w: %w", err, reason)
		}
	}
	return err
}
