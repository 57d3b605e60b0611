package main

import (
	"sync"
	"sync/atomic"
	"time"
)

// A parking is a holder, and goroutines that will each wait for its lock once.
type parking struct {
	*trial
	unlock          unlockFunc
	start           chan struct{} // close it to make them ask
	running         sync.WaitGroup
	granted, failed atomic.Int64
}

func newParking(t *trial) (*parking, error) {
	clients, err := t.open()
	if err != nil {
		return nil, err
	}
	p := &parking{trial: t, start: make(chan struct{})}
	for _, lock := range clients { // a connection's buffers are not a waiter's
		unlock, err := lock(t.ctx, t.prefix)
		if err == nil {
			err = unlock()
		}
		if err != nil {
			return nil, err
		}
	}
	if p.unlock, err = clients[0](t.ctx, t.prefix); err != nil {
		return nil, err
	}
	for i := range t.goroutines {
		p.running.Go(func() {
			<-p.start
			unlock, err := clients[i%len(clients)](t.ctx, t.prefix)
			if err != nil {
				p.failed.Add(1)
				return
			}
			p.granted.Add(1)
			_ = unlock()
		})
	}
	return p, nil
}

// arrivalTime is for all the waiters to arrive: most peers cannot say who waits.
const arrivalTime = 2 * time.Second

// end adds to s the waits that have ended, which none should have.
func (p *parking) end(s sample) sample {
	s[overlaps], s[failures] = float64(p.granted.Load()), float64(p.failed.Load())
	p.stop()
	_ = p.unlock() // some contenders have let go with the context
	p.running.Wait()
	return s
}

// park counts what waiters send while nothing happens.
func park(t *trial) (sample, error) {
	p, err := newParking(t)
	if err != nil {
		return nil, err
	}
	close(p.start)
	time.Sleep(arrivalTime)
	return p.end(t.idle()), nil
}

// weighWaiters measures what goroutines cost by waiting for a lock, beyond what they
// cost while they waited for a channel.
func weighWaiters(t *trial) (sample, error) {
	p, err := newParking(t)
	if err != nil {
		return nil, err
	}
	before := weigh()
	close(p.start)
	time.Sleep(t.window)
	after, n := weigh(), float64(t.goroutines)
	return p.end(sample{
		waiterGoroutines: max(after.goroutines-before.goroutines, 0) / n,
		waiterHeap:       (after.heap - before.heap) / n,
		waiterStack:      max(after.stacks-before.stacks, 0) / n,
	}), nil
}
