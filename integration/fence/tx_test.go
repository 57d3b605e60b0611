package fence_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/fence"
)

func TestTxRefusesAnEarlierWriter(t *testing.T) {
	onEach(t, func(b *bank) {
		first := b.hold(b.locks.Mutex("a"))
		b.must(b.fence.Tx(b.ctx, first, debit(1, nil)))
		b.must(b.fence.Tx(b.ctx, first, debit(1, nil)))
		second := b.usurp("a", b.locks.Mutex("a"))
		b.must(b.fence.Tx(b.ctx, second, nothing)) // a holder that only reads counts too
		b.must(first.Err())

		err := b.fence.Tx(b.ctx, first, forbidden)
		b.want(err, fence.ErrStale)
		b.want(err, dlock.ErrLost)
		b.must(b.fence.Tx(b.ctx, second, debit(10, nil)))
		b.wantBalance(88)

		b.must(second.Unlock())
		b.want(b.fence.Tx(b.ctx, second, forbidden), dlock.ErrLost)
		b.must(b.fence.Tx(b.ctx, b.hold(b.locks.Mutex("a")), nothing))
		b.want(b.fence.Tx(b.ctx, second, forbidden), fence.ErrStale)
	})
}

func TestTxWaitsForAnEarlierWriterThatIsAtWork(t *testing.T) {
	onEach(t, func(b *bank) {
		// The Multi has "a" at once, and must not read from a snapshot of that moment.
		for i, next := range []dlock.Locker{b.locks.Mutex("b"), b.locks.Multi("a", "b"), b.locks.RWMutex("b").RLocker()} {
			b.exec(`UPDATE accounts SET balance = 100`)
			first := b.usurp("b", b.locks.Mutex("b"))
			resume := b.pause(func(stop func()) error { return b.fence.Tx(b.ctx, first, debit(30, stop)) })
			second := b.usurp("b", next)
			seen := make(chan error, 1)
			go func() { seen <- b.fence.Tx(b.ctx, second, sees(70)) }()
			b.wantBlocked(func(ctx context.Context) error { return b.fence.Tx(ctx, second, forbidden) })
			b.must(resume())
			if err := <-seen; err != nil {
				b.Fatalf("successor %d: %v", i, err)
			}
			b.must(second.Unlock())
		}
	})
}

func sees(want int) func(*sql.Tx) error {
	return func(tx *sql.Tx) error {
		got, err := readBalance(tx, 1)
		if err == nil && got != want {
			err = fmt.Errorf("read a balance of %d, want %d", got, want)
		}
		return err
	}
}

// Every caller believes that it holds the lock.
func TestTxOrdersACrowdOfHolders(t *testing.T) {
	onEach(t, func(b *bank) {
		var leases [crowd]*dlock.Lease
		for i := range leases {
			leases[i] = b.usurp("a", b.locks.Mutex("a"))
		}
		var debits atomic.Int32
		b.together(func(i int) error {
			for range 3 {
				if err := b.fence.Tx(b.ctx, leases[i], debit(1, nil)); errors.Is(err, fence.ErrStale) && i < crowd-1 {
					break
				} else if err != nil {
					return err
				}
				debits.Add(1)
			}
			return nil
		})
		b.wantBalance(100 - int(debits.Load()))
	})
}

func TestTxWithReaders(t *testing.T) {
	onEach(t, func(b *bank) {
		rw := b.locks.RWMutex("a")
		writer := b.hold(rw)
		b.must(b.fence.Tx(b.ctx, writer, nothing))
		early, late := b.usurp("a", rw.RLocker()), b.hold(rw.RLocker())
		b.must(b.fence.Tx(b.ctx, late, sees(100)))
		b.must(b.fence.Tx(b.ctx, early, sees(100)))
		b.want(b.fence.Tx(b.ctx, writer, forbidden), fence.ErrStale)

		b.must(b.fence.Tx(b.ctx, b.usurp("a", rw), nothing))
		b.want(b.fence.Tx(b.ctx, late, forbidden), fence.ErrStale)
	})
}

func TestAFrozenReaderBlocksNobodyAndSeesNoLaterWrite(t *testing.T) {
	onEach(t, func(b *bank) {
		if b.isolation == sql.LevelSerializable && b.dialect != fence.Postgres {
			b.fence = fence.New(b.open(strings.TrimSuffix(b.dsn, "&_txlock=immediate")), b.dialect) // at that level their reads take locks
		}
		rw := b.locks.RWMutex("a")
		frozen := b.hold(rw.RLocker())
		resume := b.pause(func(stop func()) error {
			return b.fence.Tx(b.ctx, frozen, func(tx *sql.Tx) error { stop(); return sees(100)(tx) })
		})
		b.must(b.fence.Tx(b.ctx, b.hold(rw.RLocker()), sees(100)))
		b.must(b.fence.Tx(b.ctx, b.usurp("a", rw), debit(30, nil)))
		b.must(resume())
	})
}

func TestAFrozenReaderCannotWriteAfterALaterWriter(t *testing.T) {
	onEach(t, func(b *bank) {
		if b.isolation == sql.LevelSerializable && b.dialect != fence.Postgres {
			b.fence = fence.New(b.open(strings.TrimSuffix(b.dsn, "&_txlock=immediate")), b.dialect) // at that level their reads take locks
		}
		rw := b.locks.RWMutex("a")
		frozen := b.hold(rw.RLocker())
		resume := b.pause(func(stop func()) error {
			return b.fence.Tx(b.ctx, frozen, func(tx *sql.Tx) error {
				stop()
				_, err := tx.ExecContext(b.ctx, `UPDATE accounts SET balance = 0 WHERE id = 2`)
				return err
			})
		})
		b.must(b.fence.Tx(b.ctx, b.usurp("a", rw), debit(30, nil)))
		if err, balance := resume(), b.number(`SELECT balance FROM accounts WHERE id = 2`); err == nil || balance != 100 {
			b.Fatalf("the stale reader got the error %v and left %d, want an error and 100", err, balance)
		}
	})
}

func TestTxWithMulti(t *testing.T) {
	onEach(t, func(b *bank) {
		single := b.hold(b.locks.Mutex("c"))
		multi := b.usurp("c", b.locks.Multi("b", "c", "a"))
		b.must(b.fence.Tx(b.ctx, multi, nothing))
		b.want(b.fence.Tx(b.ctx, single, forbidden), fence.ErrStale)
		b.must(b.fence.Tx(b.ctx, b.usurp("c", b.locks.Mutex("c")), nothing))
		b.want(b.fence.Tx(b.ctx, multi, forbidden), fence.ErrStale)
	})
}

// A watchedContext tells when its caller blocks. Stats counts a call sooner, before it is in the cohort.
type watchedContext struct {
	context.Context
	waitedOn atomic.Bool
}

func (c *watchedContext) Done() <-chan struct{} {
	c.waitedOn.Store(true)
	return c.Context.Done()
}

func TestTxWithCohort(t *testing.T) {
	onEach(t, func(b *bank) {
		m := b.locks.Mutex("a", dlock.Cohort(crowd))
		first := b.hold(m)
		turns := make(chan *dlock.Lease, 1)
		ctx := &watchedContext{Context: b.ctx}
		go func() { lease, _ := m.Lock(ctx); turns <- lease }()
		b.await("the second turn waits", ctx.waitedOn.Load)
		b.must(b.fence.Tx(b.ctx, first, debit(1, nil)))
		b.must(first.Unlock())
		second := <-turns
		defer second.Unlock()
		if first.Token() != second.Token() {
			b.Fatal("the turns do not share a token")
		}
		b.must(b.fence.Tx(b.ctx, second, debit(1, nil)))
		b.want(b.fence.Tx(b.ctx, first, forbidden), dlock.ErrLost)
		b.wantBalance(98)
	})
}

func TestTxWithDowngradeAndReentry(t *testing.T) {
	onEach(t, func(b *bank) {
		rw := b.locks.RWMutex("a", dlock.Reentrant())
		lease := b.hold(rw)
		inner, err := rw.RLock(lease.Context())
		b.must(err)
		b.must(b.fence.Tx(b.ctx, inner, sees(100)))
		b.must(inner.Unlock())
		b.must(b.fence.Tx(b.ctx, lease, debit(1, nil)))

		b.must(lease.Downgrade(b.ctx))
		b.must(b.fence.Tx(b.ctx, b.hold(rw.RLocker()), sees(99)))
		b.must(b.fence.Tx(b.ctx, lease, sees(99)))
		b.must(b.fence.Tx(b.ctx, b.usurp("a", rw), nothing))
		b.want(b.fence.Tx(b.ctx, lease, forbidden), fence.ErrStale)
	})
}

func TestTxRollsBack(t *testing.T) {
	onEach(t, func(b *bank) {
		lease, failure := b.hold(b.locks.Mutex("a")), errors.New("declined")
		b.want(b.fence.Tx(b.ctx, lease, func(tx *sql.Tx) error { return errors.Join(debit(1, nil)(tx), failure) }), failure)
		func() {
			defer func() { b.want(recover().(error), failure) }()
			_ = b.fence.Tx(b.ctx, lease, func(tx *sql.Tx) error { b.must(debit(1, nil)(tx)); panic(failure) })
		}()
		ctx, cancel := context.WithCancelCause(b.ctx)
		defer cancel(nil)
		b.want(b.fence.Tx(ctx, lease, func(tx *sql.Tx) error { defer cancel(dlock.ErrLost); return debit(1, nil)(tx) }), dlock.ErrLost)
		b.must(b.fence.Tx(b.ctx, lease, sees(100)))

		b.want(b.fence.Tx(b.ctx, b.hold(b.locks.Semaphore("s", 2)), forbidden), errors.ErrUnsupported)
	})
}

// Two holders of different locks each write one account, and then the other's.
func TestTxRunsAgainAfterADeadlock(t *testing.T) {
	onEach(t, func(b *bank) {
		var runs atomic.Int32
		var halfway sync.WaitGroup
		halfway.Add(2)
		results := make(chan error, 2)
		for id := 1; id <= 2; id++ {
			lease := b.hold(b.locks.Mutex(fmt.Sprint(id)))
			meet := sync.OnceFunc(func() {
				if halfway.Done(); b.dialect != fence.SQLite { // which has one writer at a time
					halfway.Wait()
				}
			})
			go func() {
				results <- b.fence.Tx(b.ctx, lease, func(tx *sql.Tx) error {
					runs.Add(1)
					_, err := tx.Exec(fmt.Sprint(`UPDATE accounts SET balance = balance - 1 WHERE id = `, id))
					if meet(); err == nil {
						_, err = tx.Exec(fmt.Sprint(`UPDATE accounts SET balance = balance - 1 WHERE id = `, 3-id))
					}
					if err != nil {
						return fmt.Errorf("transfer: %w", err)
					}
					return nil
				})
			}()
		}
		b.must(errors.Join(<-results, <-results))
		b.wantBalance(98)
		if runs.Load() < 3 && b.dialect != fence.SQLite {
			b.Errorf("the functions ran %d times, so there was no deadlock", runs.Load())
		}
	})
}
