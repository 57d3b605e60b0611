package conformance

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dlock/dlock"
)

// The times that dlock states for its own calls.
const (
	unlockTime = time.Second
	tryTime    = 2 * time.Second
	closeTime  = 4 * time.Second
)

// An attempt is a call to Lock that runs in the background.
type attempt struct {
	e      *env
	cancel context.CancelFunc
	done   <-chan struct{}
	// These are set once done is closed.
	lease *dlock.Lease
	err   error
	at    time.Time
}

func (e *env) start(ctx context.Context, l dlock.Locker) *attempt {
	a := &attempt{e: e}
	ctx, a.cancel = context.WithCancel(ctx)
	a.done = e.spawn(func() {
		a.lease, a.err = l.Lock(ctx)
		a.at = time.Now()
		e.adopt(a.lease, a.err)
	})
	return a
}

// adopt checks what every grant must satisfy, and keeps it to be freed when the case ends.
func (e *env) adopt(lease *dlock.Lease, err error) {
	if (lease == nil) == (err == nil) {
		e.fatalf("got the lease %v with the error %v, want exactly one", lease, err)
	}
	if lease != nil {
		e.mu.Lock()
		e.leases = append(e.leases, lease)
		e.mu.Unlock()
		if lease.Token() <= 0 {
			e.fatalf("a grant has the token %d, want a positive one", lease.Token())
		}
	}
}

func (a *attempt) granted(within time.Duration) *dlock.Lease {
	a.e.await(a.done, within, "a grant")
	a.e.must(a.err, "Lock")
	return a.lease
}

func (a *attempt) fails(within time.Duration, want error) {
	a.e.await(a.done, within, "Lock to fail with: "+want.Error())
	a.e.is(a.err, want, "Lock")
}

// pending checks that the attempt still waits.
func (a *attempt) pending() {
	if closed(a.done) {
		a.e.must(a.err, "Lock should still wait, but failed")
		a.e.fatalf("Lock was granted while it should still wait%s", a.e.losses())
	}
}

// losses tells two holders apart from one that could not renew, as on a starved machine.
func (e *env) losses() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, lease := range slices.Backward(e.leases) {
		if err := lease.Err(); errors.Is(err, dlock.ErrLost) {
			return " (a lease of this case had ended: " + err.Error() + ")"
		}
	}
	return ""
}

// blocked checks that the attempt goes on waiting.
func (a *attempt) blocked() {
	a.e.sleep(settle)
	a.pending()
}

// giveUp cancels the attempt, which must not have been granted.
func (a *attempt) giveUp() {
	a.cancel()
	a.fails(prompt, context.Canceled)
}

// succeeds checks that the attempt is granted, but only after old was told of
// its loss and its validity had run out.
func (a *attempt) succeeds(old *dlock.Lease, within time.Duration) *dlock.Lease {
	until := old.ValidUntil()
	lease := a.granted(within)
	if old.Context().Err() == nil {
		a.e.fatalf("a rival was granted the lock before the holder's context had ended")
	}
	if early := max(until.Sub(a.at), old.ValidUntil().Sub(a.at)); early > 0 {
		a.e.fatalf("a rival was granted the lock %v before the holder's ValidUntil", early)
	}
	a.e.lost(old)
	return lease
}

// lock takes a lock that is free, or about to be.
func (e *env) lock(l dlock.Locker) *dlock.Lease { return e.start(e.ctx, l).granted(prompt) }

func (e *env) try(ctx context.Context, l dlock.Locker) (lease *dlock.Lease, err error) {
	err = e.bounded(tryTime+prompt, "TryLock", func() (err error) {
		lease, err = l.TryLock(ctx)
		e.adopt(lease, err)
		return err
	})
	return lease, err
}

// busy checks that a try finds a rival.
func (e *env) busy(l dlock.Locker) {
	_, err := e.try(e.ctx, l)
	e.is(err, dlock.ErrBusy, "TryLock of a lock that is taken")
}

func (e *env) release(lease *dlock.Lease) error {
	return e.bounded(unlockTime+prompt, "Unlock", lease.Unlock)
}

// unlock ends a hold that must have been sound to the end.
func (e *env) unlock(lease *dlock.Lease) {
	e.held(lease)
	e.must(e.release(lease), "Unlock")
}

func (e *env) held(lease *dlock.Lease) {
	e.must(lease.Err(), "the lease has ended")
	e.must(context.Cause(lease.Context()), "the lease's context has ended")
}

func (e *env) lost(lease *dlock.Lease) {
	e.is(lease.Err(), dlock.ErrLost, "Lease.Err")
	e.is(context.Cause(lease.Context()), dlock.ErrLost, "the cause of the lease's context")
}

// renewed waits for the next renewal of a lease, which must not end meanwhile.
func (e *env) renewed(lease *dlock.Lease) {
	until := lease.ValidUntil()
	e.eventually(e.lapse(), "a renewal", func() bool {
		e.held(lease)
		return lease.ValidUntil().After(until)
	})
}

// free checks that p can soon take every name of the subject. A case with the
// longer lease can tell this from a lapse.
func (e *env) free(p *peer) {
	for _, name := range e.side.names {
		e.unlock(e.lock(p.Mutex(name)))
	}
}

// is checks that err is want, and not also a kind that calls for another response.
func (e *env) is(err, want error, what string) {
	if !errors.Is(err, want) {
		e.fatalf("%s: got %v, want %q", what, err, want)
	}
	for _, other := range []error{dlock.ErrBusy, dlock.ErrDeadlock, dlock.ErrInvalidName} {
		if !errors.Is(want, other) && errors.Is(err, other) {
			e.fatalf("%s: got %v, which is %q as well as %q", what, err, other, want)
		}
	}
	if errors.Is(want, dlock.ErrBusy) && errors.Is(err, dlock.ErrUnavailable) {
		e.fatalf("%s: got %v, which is both busy and unavailable", what, err)
	}
}

// fenced checks the token of a write hold against that of an earlier hold.
func (e *env) fenced(earlier int64, write *dlock.Lease) {
	if write.Token() <= earlier {
		e.fatalf("a write hold has the token %d after a hold with %d", write.Token(), earlier)
	}
}
