package fence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/dlock/dlock"
)

// ErrStale means that a later holder of the lock has been to the database. It also
// matches [dlock.ErrLost].
var ErrStale = fmt.Errorf("%w: the database has seen a later holder", dlock.ErrLost)

// Tx records the tokens of all the lease's names, and runs fn in a transaction that
// it commits if fn returns nil. If a later holder has been there it returns
// [ErrStale], and if the lease has ended, [dlock.ErrLost]. Then fn is not called.
//
// Under a write hold, fn has the names to itself: the next holder's Tx waits until
// this one has ended. Under a read hold, fn sees the database at one moment that is
// before any later writer's. It may not write, and readers run side by side. The holders
// of a semaphore do not exclude each other, so a permit gets [errors.ErrUnsupported].
//
// The transaction is rolled back when ctx ends. After a deadlock or a serialization
// failure it runs again, up to 100 times. So fn must return the errors of its
// statements, and have no effect outside the transaction. It must not commit, nor
// call Tx for one of the same names.
func (f *DB) Tx(ctx context.Context, lease *dlock.Lease, fn func(*sql.Tx) error) error {
	if err := f.check(); err != nil {
		return err
	}
	if lease == nil || fn == nil {
		return errors.New("fence: Tx needs a lease and a function")
	}
	mode := lease.Mode()
	opts, admit := sql.TxOptions{Isolation: f.isolation}, f.admitWriter
	switch mode {
	case dlock.Write:
	case dlock.Read:
		// The token is committed on its own, so that fn holds no row that other readers
		// need. This waits for an earlier writer that is at work, and shuts out the rest.
		err := f.retry(ctx, func() error {
			return f.transact(ctx, opts, func(tx *sql.Tx) error { return f.raiseTokens(ctx, tx, lease, mode) })
		})
		if err != nil {
			return err
		}
		// With no row held, nothing would stop a frozen reader's write after a later holder's.
		// SQLite's drivers ignore ReadOnly, but it refuses a write from an old snapshot.
		opts, admit = sql.TxOptions{Isolation: max(f.isolation, f.dialect.snapshot), ReadOnly: true}, f.admitReader
	default:
		return fmt.Errorf("fence: %w: a semaphore's holders cannot be fenced; use Once", errors.ErrUnsupported)
	}

	runs := 0
	return f.retryWork(ctx, &runs, func() error {
		return f.transact(ctx, opts, func(tx *sql.Tx) error {
			if err := admit(ctx, tx, lease); err != nil {
				return err
			}
			// The turns of a Cohort share a token, so the database cannot order them. This
			// does: the rows are locked by now, and the next turn begins after this one ends.
			if err := lease.Err(); errors.Is(err, dlock.ErrLost) {
				return err
			} else if err != nil {
				return fmt.Errorf("%w: it has been unlocked", dlock.ErrLost)
			}
			runs++
			return fn(tx)
		})
	})
}

// admitWriter locks the lease's rows, and fails if any later holder has been there.
func (f *DB) admitWriter(ctx context.Context, tx *sql.Tx, lease *dlock.Lease) error {
	if err := f.raiseTokens(ctx, tx, lease, dlock.Write); err != nil {
		return err
	}
	return f.checkTokens(ctx, tx, lease, `SELECT token FROM dlock_tokens WHERE name = $1`+f.dialect.forUpdate)
}

// admitReader takes the snapshot that fn will read, and fails if a later writer is
// in it. Readers' tokens say nothing about each other.
func (f *DB) admitReader(ctx context.Context, tx *sql.Tx, lease *dlock.Lease) error {
	return f.checkTokens(ctx, tx, lease, `SELECT write_token FROM dlock_tokens WHERE name = $1`)
}

// raiseTokens takes the rows in sorted order, so two leases cannot deadlock over them.
func (f *DB) raiseTokens(ctx context.Context, tx *sql.Tx, lease *dlock.Lease, mode dlock.Mode) error {
	for _, name := range lease.Names() {
		token, _ := lease.TokenOf(name)
		var writeToken int64
		if mode == dlock.Write {
			writeToken = token
		}
		if _, err := tx.ExecContext(ctx, f.sql(f.dialect.raiseTokens), []byte(name), token, writeToken); err != nil {
			return fmt.Errorf("fence: record the token of %q: %w", name, err)
		}
	}
	return nil
}

// checkTokens accepts a token equal to the highest, since one hold can have many transactions.
func (f *DB) checkTokens(ctx context.Context, tx *sql.Tx, lease *dlock.Lease, query string) error {
	for _, name := range lease.Names() {
		var highest int64
		if err := tx.QueryRowContext(ctx, f.sql(query), []byte(name)).Scan(&highest); err != nil {
			return fmt.Errorf("fence: read the token of %q: %w", name, err)
		}
		if token, _ := lease.TokenOf(name); token < highest {
			return fmt.Errorf("%w of %q: token %d is above %d", ErrStale, name, highest, token)
		}
	}
	return nil
}
