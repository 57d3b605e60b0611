package dlock_test

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

// oneAtATime is a server that works through its requests in order of arrival,
// whether or not their senders still wait.
func oneAtATime(each time.Duration) fault {
	busy := make(chan struct{}, 1)
	return func(_ context.Context, apply func()) error {
		busy <- struct{}{}
		time.Sleep(each)
		apply()
		<-busy
		return nil
	}
}

func TestCrowdCostsNoHold(t *testing.T) {
	inWorld(t, func(w world) {
		held := w.lock(w.client.Mutex("held"))
		w.link.inject(oneAtATime(10*time.Millisecond), "Enqueue", "Renew", "Remove")
		leases := make([]*dlock.Lease, 4000)
		var crowd sync.WaitGroup
		for i := range leases {
			crowd.Go(func() { leases[i], _ = w.client.Mutex(strconv.Itoa(i)).Lock(w.Context()) })
		}
		crowd.Wait()
		for _, lease := range leases {
			crowd.Go(func() {
				if err := lease.Unlock(); err != nil {
					w.Error(err)
				}
			})
		}
		time.Sleep(2 * ttl)
		w.must(held.Unlock())
	})
}

func TestCrowdOnADeadShardKeepsNobodyOut(t *testing.T) {
	inWorld(t, func(w world) {
		w.link.inject(hang, "Enqueue")
		for range 1000 {
			go func() { _, _ = w.client.Mutex("dead").Lock(w.Context()) }()
		}
		time.Sleep(time.Second)
		synctest.Wait()
		w.link.heal() // for new requests only
		lease, err := w.client.Mutex("healthy").TryLock(w.Context())
		w.must(err)
		w.must(lease.Unlock())
		w.must(w.client.Close())
	})
}

func TestCallersLeaveAFullGate(t *testing.T) {
	inWorld(t, func(w world) {
		w.link.inject(slowReply(300*time.Millisecond), "Enqueue")
		ctx, cancel := context.WithTimeout(w.Context(), 100*time.Millisecond)
		defer cancel()
		var crowd sync.WaitGroup
		for range 1000 {
			crowd.Go(func() { _, _ = w.client.Mutex("a").Lock(ctx) })
		}
		crowd.Wait()
		w.at(150*time.Millisecond, "all had left")
		time.Sleep(time.Second)
		if n := w.link.count("Enqueue"); n != 512 {
			w.Errorf("%d requests were sent, want only those that were through the gate", n)
		}
		w.entries("a", 0)
	})
}

// limited can renew only so many tickets in one call's time, and then none.
type limited struct{ backend.Backend }

func (l limited) Renew(ctx context.Context, tickets []backend.Ticket) ([]backend.State, error) {
	if len(tickets) > 1100 {
		return nil, hang(ctx, nil)
	}
	return l.Backend.Renew(ctx, tickets)
}

func TestOldestHoldsAreRenewedFirst(t *testing.T) {
	inWorld(t, func(w world) {
		c := w.over(limited{w.link})
		defer c.Close()
		old := w.lock(c.Mutex("old"))
		time.Sleep(time.Second)
		for i := range 2500 {
			w.lock(c.Mutex(strconv.Itoa(i)))
		}
		time.Sleep(2 * ttl)
		w.must(old.Unlock())
	})
}
