package dlock

import (
	"errors"
	"fmt"
	"time"
)

// LockOption configures a lock. A senseless value makes each attempt to take
// the lock fail with an error that names it.
type LockOption func(*lock) error

// MaxWait makes Lock give up after d, with [ErrBusy]. Since that needs fresh
// evidence of a rival, Lock then asks once more, and returns [ErrUnavailable] if
// no answer comes within a second. MaxWait(0) is a TryLock.
func MaxWait(d time.Duration) LockOption {
	return func(l *lock) error {
		if d < 0 {
			return fmt.Errorf("dlock: MaxWait(%v) is negative", d)
		}
		l.maxWait = d
		return nil
	}
}

// MaxHold ends the hold d after the grant, however healthy the holder. The
// lease's context ends then, with [ErrLost]. The lock passes on at Unlock, or a
// grace period later. Where re-entry shares a hold, the earliest limit counts.
func MaxHold(d time.Duration) LockOption {
	return func(l *lock) error {
		if d <= 0 {
			return fmt.Errorf("dlock: MaxHold(%v) is not positive", d)
		}
		l.maxHold = d
		return nil
	}
}

// Reentrant lets a call join the hold that its context comes from, where it
// would fail with [ErrDeadlock]. The hold ends at the last Unlock. Every
// goroutine that has the context can join, so it does not exclude them from each
// other. A read can join a write. A write can never join a read.
func Reentrant() LockOption {
	return func(l *lock) error {
		l.reentrant = true
		return nil
	}
}

// Cohort is for one very hot name. Up to n goroutines of this client take turns
// under one grant from the server before the lock passes on.
//
// They still hold one at a time, but they share the grant's token, so a resource
// must accept a token that equals the highest it has seen, and fencing does not
// tell them apart. They also go ahead of waiters on other clients, which relaxes
// FIFO. Cohort applies to Lock on a [Mutex] or an [RWMutex].
func Cohort(n int) LockOption {
	return func(l *lock) error {
		if n < 1 {
			return fmt.Errorf("dlock: Cohort(%d) is not positive", n)
		}
		if l.mode == Permit || len(l.names) > 1 {
			return errors.New("dlock: Cohort does not apply to a Semaphore or a Multi")
		}
		l.cohort = n
		return nil
	}
}

// Label is this acquisition's [Entry.Label], in place of the client's. It has at
// most 256 bytes. A call that joins a hold by re-entry leaves its label as it is.
func Label(text string) LockOption {
	return func(l *lock) error {
		l.label = text
		return checkLabel(text)
	}
}

// ExplainBusy makes an [ErrBusy] a [*BusyError], which says who holds the lock.
// That costs a call that fails one more request for each name, and up to a second.
func ExplainBusy() LockOption {
	return func(l *lock) error {
		l.explainBusy = true
		return nil
	}
}
