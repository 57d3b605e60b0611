package main

import (
	"errors"
	"fmt"
	"log"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A load is goroutines that lock and unlock until their trial stops.
type load struct {
	*trial
	workers   []worker
	running   sync.WaitGroup
	grants    atomic.Int64
	measuring atomic.Bool
	over      atomic.Bool // the round has ended; the load goes on while the servers are read
	overlaps  atomic.Int64
	failures  atomic.Int64
}

type worker struct {
	waits  []time.Duration // of the grants that were measured
	unmet  time.Time       // the start of a wait that was open at the end of the round
	lock   lockFunc
	name   string
	inside *atomic.Int32 // how many believe that they hold the name
}

// cycle measures how fast, and how fairly, a lock goes round.
func cycle(t *trial) (sample, error) {
	l, err := startLoad(t)
	if err != nil {
		return nil, err
	}
	return l.measure()
}

func startLoad(t *trial) (*load, error) {
	clients, err := t.open()
	if err != nil {
		return nil, err
	}
	l := &load{trial: t, workers: make([]worker, t.goroutines)}
	name, inside := t.prefix, new(atomic.Int32)
	for i := range l.workers {
		if t.distinct {
			name, inside = fmt.Sprint(t.prefix, "-", i), new(atomic.Int32)
		}
		l.workers[i] = worker{lock: clients[i%len(clients)], name: name, inside: inside}
		l.running.Go(func() { l.work(&l.workers[i]) })
	}
	return l, nil
}

func (l *load) work(w *worker) {
	for l.ctx.Err() == nil {
		asked := time.Now()
		unlock, err := w.lock(l.ctx, w.name)
		if l.ctx.Err() != nil && w.unmet.IsZero() {
			w.unmet = asked
		}
		if err == nil {
			l.grants.Add(1)
			// Some contenders let go when the trial stops, wherever their holder is.
			if w.inside.Add(1) > 1 && l.ctx.Err() == nil {
				l.overlaps.Add(1)
			}
			if l.measuring.Load() {
				w.waits = append(w.waits, time.Since(asked))
			} else if l.over.Load() && w.unmet.IsZero() {
				w.unmet = asked
			}
			time.Sleep(l.inside)
			w.inside.Add(-1)
			err = unlock()
		}
		if err != nil && l.ctx.Err() == nil && l.failures.Add(1) == 1 {
			log.Printf("%s: %v", l.contender.name, err)
		}
	}
}

func (l *load) measure() (sample, error) {
	// The first hand-over comes after the rush to join the queue, if it comes at all.
	for start := time.Now(); l.grants.Load() < 2 && time.Since(start) < 2*time.Second; {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(min(l.window, roundTime) / 8) // pools fill and scripts load
	s := sample{starved: 0}
	endServer, endClient := l.startMeter(s, l.readServer), l.startMeter(s, readClient)
	l.measuring.Store(true)
	start := time.Now()
	time.Sleep(l.window)
	l.over.Store(true)
	l.measuring.Store(false)
	end := time.Now()
	err := errors.Join(endClient(), endServer())
	l.stop()
	l.running.Wait()
	if err != nil {
		return nil, err
	}

	s[overlaps], s[failures] = float64(l.overlaps.Load()), float64(l.failures.Load())
	shares := make([]float64, l.clients)
	var waits []time.Duration
	for i, w := range l.workers {
		shares[i%l.clients] += float64(len(w.waits))
		s[rate] += float64(len(w.waits)) / end.Sub(start).Seconds()
		if len(w.waits) == 0 {
			s[starved]++
		}
		waits = append(waits, w.waits...)
		if !w.unmet.IsZero() && w.unmet.Before(end) {
			waits = append(waits, end.Sub(w.unmet))
		}
	}
	if len(waits) == 0 {
		return nil, errors.New("no lock was granted in the round")
	}
	slices.Sort(waits)
	s[p99], s[fairness] = waits[len(waits)*99/100].Seconds()*1000, jain(shares)
	return s, nil
}

// jain is 1 when all shares are equal, and 1/n when one of n has everything.
func jain(shares []float64) float64 {
	var sum, squares float64
	for _, x := range shares {
		sum, squares = sum+x, squares+x*x
	}
	return sum * sum / max(1, squares*float64(len(shares)))
}
