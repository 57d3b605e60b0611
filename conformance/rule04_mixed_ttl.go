package conformance

import (
	"errors"
	"slices"
	"time"

	"github.com/dlock/dlock"
)

// Clients of one name can have different TTLs, as during a change of settings.
// Each ticket lasts for its own, whoever reads or writes the queue.
func mixedTTLCases() []testCase {
	return slices.Concat(
		testCase{name: "ShortTTLSparesALongOne", run: shortTTLSparesALongOne, lapses: true, slow: true}.only(writer),
		testCase{name: "LongTTLKeepsNoShortOne", run: longTTLKeepsNoShortOne, lapses: true}.only(writer),
	)
}

// The long leases are not renewed meanwhile, so nothing repairs them. Some names
// are left alone after the visit, for a store that expires a queue as a whole.
func shortTTLSparesALongOne(e *env) {
	short := e.client()
	long := e.clientWithTTL(max(longTTL, 5*e.ttl()))
	leases := map[string]*dlock.Lease{}

	leases["awaited"] = e.lock(long.Mutex("awaited"))
	waiter := short.queue(short.Mutex("awaited"))

	leases["visited"] = e.lock(long.Mutex("visited"))
	short.queue(short.Mutex("visited")).giveUp()

	// A grant is on the waiter's lease, not on that of the client that lets it in.
	ahead := e.lock(short.Mutex("handed over"))
	next := long.queue(long.Mutex("handed over"))
	e.unlock(ahead)
	leases["handed over"] = next.granted(prompt)

	leases["shared"] = e.lock(long.RWMutex("shared").RLocker())
	sharer := e.lock(short.RWMutex("shared").RLocker())
	e.renewed(sharer)
	e.unlock(sharer)

	e.sleep(e.ttl() * 3 / 2)
	for name, lease := range leases {
		_, err := e.try(e.ctx, short.Mutex(name))
		e.is(err, dlock.ErrBusy, "TryLock of a lock that a client with a longer TTL holds ("+name+")")
		if name == "awaited" && closed(waiter.done) {
			e.fatalf("a waiter was granted a lock that a client with a longer TTL holds")
		}
		e.unlock(lease)
	}
	waiter.granted(prompt)
}

// The rival only tries. A waiter may not hear of a lapse before its own renewal.
func longTTLKeepsNoShortOne(e *env) {
	dead := e.client()
	long := e.clientWithTTL(max(longTTL, 5*e.ttl()))
	old := map[string]*dlock.Lease{
		"written": e.lock(dead.Mutex("written")),
		"shared":  e.lock(dead.RWMutex("shared").RLocker()),
	}
	e.unlock(e.lock(long.RWMutex("shared").RLocker()))
	long.queue(long.Mutex("written")).giveUp()
	ahead := e.lock(long.Mutex("handed over"))
	waiter := dead.queue(dead.Mutex("handed over"))
	e.unlock(ahead)
	old["handed over"] = waiter.granted(prompt)
	dead.silence()

	deadline := time.Now().Add(e.lapse())
	for name, lease := range old {
		e.eventually(time.Until(deadline), "a dead client's hold of "+name+" to lapse by its own TTL, not its rival's", func() bool {
			_, err := e.try(e.ctx, long.Mutex(name))
			if errors.Is(err, dlock.ErrBusy) {
				e.sleep(settle)
			}
			return err == nil
		})
		e.lost(lease)
	}
}
