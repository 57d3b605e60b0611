package lab

import (
	"context"
	"database/sql"
	"errors"

	_ "github.com/jackc/pgx/v5/stdlib" // the ledger's driver

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/fence"
)

// A defence is what keeps an invoice from being paid twice. A trial's workers are
// handed the same invoice, and the ledger has one copy of it for each defence.
type defence string

const (
	lockAlone defence = "lock"       // read whether it is paid, check the lease, pay
	fenceTx   defence = "fence.Tx"   // the same, with the read and the write each in a Tx
	onceDo    defence = "once.Do"    // inside Do: check the lease, pay
	fenceOnce defence = "fence.Once" // inside Once: pay
)

func (c *column) defences() []defence {
	switch c.role {
	case setup:
		return []defence{lockAlone, fenceTx, fenceOnce}
	case recipe:
		return []defence{onceDo}
	default:
		return []defence{lockAlone}
	}
}

// A ledger is a PostgreSQL of its own, which no fault touches.
type ledger struct {
	dsn   string
	db    *sql.DB
	fence *fence.DB
}

func openLedger(dsn string) (*ledger, error) {
	db, err := sql.Open("pgx", dsn)
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(2)
	return &ledger{dsn, db, fence.New(db, fence.Postgres)}, nil
}

func (l *ledger) create(ctx context.Context) error {
	_, err := l.db.ExecContext(ctx, `CREATE TABLE payments (invoice text, defence text); CREATE INDEX ON payments (invoice)`)
	return errors.Join(err, l.fence.Migrate(ctx))
}

const (
	countPayments = `SELECT count(*) FROM payments WHERE invoice = $1 AND defence = $2`
	addPayment    = `INSERT INTO payments VALUES ($1, $2)`
)

// A visit is one holder's dealings with the ledger.
type visit struct {
	*ledger
	invoice string
	lease   *dlock.Lease

	due   []defence // the copies that it means to pay
	stale bool      // fence.Tx has refused it for its token
}

// read finds out which copies are unpaid.
func (v *visit) read(ctx context.Context, defences []defence) error {
	for _, d := range defences {
		var paid int
		var err error
		switch d {
		case lockAlone:
			err = v.db.QueryRowContext(ctx, countPayments, v.invoice, d).Scan(&paid)
		case fenceTx:
			err = v.fence.Tx(ctx, v.lease, func(tx *sql.Tx) error { return tx.QueryRowContext(ctx, countPayments, v.invoice, d).Scan(&paid) })
		default: // these leave the question to their key
		}
		if err == nil && paid == 0 {
			v.due = append(v.due, d)
		} else if !v.acceptable(err) {
			return err
		}
	}
	return nil
}

func (v *visit) pay(ctx context.Context) error {
	for _, d := range v.due {
		insert := func(tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, addPayment, v.invoice, d)
			return err
		}
		var err error
		switch d {
		case fenceTx:
			err = v.fence.Tx(ctx, v.lease, insert)
		case fenceOnce:
			_, err = v.fence.Once(ctx, v.invoice, func(tx *sql.Tx) ([]byte, error) { return nil, insert(tx) })
		default:
			_, err = v.db.ExecContext(ctx, addPayment, v.invoice, d)
		}
		if !v.acceptable(err) {
			return err
		}
	}
	return nil
}

// acceptable tells a success or a refusal, which it notes, from a failure of the ledger.
func (v *visit) acceptable(err error) bool {
	v.stale = v.stale || errors.Is(err, fence.ErrStale)
	return err == nil || errors.Is(err, dlock.ErrLost)
}

// paidTwice returns the defences that failed an invoice.
func (l *ledger) paidTwice(ctx context.Context, invoice string) (failed []defence, err error) {
	rows, err := l.db.QueryContext(ctx, `SELECT defence FROM payments WHERE invoice = $1 GROUP BY defence HAVING count(*) > 1 ORDER BY defence`, invoice)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var d defence
		if err := rows.Scan(&d); err != nil {
			return nil, err
		}
		failed = append(failed, d)
	}
	return failed, rows.Err()
}
