package conformance

import (
	"runtime"
	"time"
)

func (e *env) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-e.ctx.Done():
		runtime.Goexit()
	}
}

// happens reports whether done is closed in time.
func (e *env) happens(done <-chan struct{}, within time.Duration) bool {
	select {
	case <-done:
	case <-time.After(within):
	case <-e.ctx.Done():
	}
	e.exitIfStopped()
	return closed(done)
}

// await fails the case unless done is closed in time.
func (e *env) await(done <-chan struct{}, within time.Duration, what string) {
	if !e.happens(done, within) {
		e.fatalf("waited %v for %s", within, what)
	}
}

// eventually fails the case unless cond comes true in time.
func (e *env) eventually(within time.Duration, what string, cond func() bool) {
	deadline := time.Now().Add(within)
	for {
		late := time.Now().After(deadline)
		if cond() {
			return
		}
		if late {
			e.fatalf("waited %v for %s", within, what)
		}
		e.sleep(poll)
	}
}

// bounded fails the case unless fn returns in time.
func (e *env) bounded(within time.Duration, what string, fn func() error) (err error) {
	e.await(e.spawn(func() { err = fn() }), within, what+" to return")
	return err
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
