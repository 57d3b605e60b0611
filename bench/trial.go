package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock/internal/faultnet"
)

const (
	defaultTTL = 30 * time.Second
	trialLimit = 3 * time.Minute // beyond the time measured
)

// A trial is one round of one contender: new clients, and names never used before.
type trial struct {
	workload
	contender contender
	servers   site
	window    time.Duration
	prefix    string
	dial      faultnet.DialFunc

	ctx     context.Context
	stop    context.CancelFunc
	closers []func()
	sent    map[string]*traffic // by server
	tickets atomic.Int64        // those of fairPrototype
}

func (w workload) try(ctx context.Context, servers site, c contender, window time.Duration) (sample, error) {
	t := &trial{workload: w, contender: c, servers: servers, window: window, prefix: rand.Text()[:8], dial: servers.Dial}
	t.ttl = cmp.Or(t.ttl, defaultTTL)
	t.ctx, t.stop = context.WithTimeout(ctx, window+trialLimit)
	delays := servers.delays
	if w.delay > 0 {
		delays = slices.Repeat([]time.Duration{w.delay}, len(servers.Nodes))
	}
	if delays != nil {
		proxies := map[string]*faultnet.Proxy{}
		for i, addr := range servers.Addrs() {
			proxies[addr] = faultnet.New(servers.Dial)
			defer proxies[addr].Close()
			proxies[addr].Delay(delays[i], 0) // Go's timers would round two halves up to twice as much
		}
		t.dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
			return proxies[addr].Dial(ctx, network, addr)
		}
	}
	if w.holds || w.counted {
		t.countTraffic()
	}
	defer t.close()
	runtime.GC() // so that nobody pays for the last contender's garbage
	return w.run(t)
}

// open connects the workload's clients.
func (t *trial) open() (clients []lockFunc, err error) {
	for range t.clients {
		lock, err := t.contender.open(t)
		if err != nil {
			return nil, err
		}
		clients = append(clients, lock)
	}
	return clients, nil
}

func (t *trial) onClose(f func()) { t.closers = append(t.closers, f) }

func (t *trial) close() {
	t.stop()
	var wg sync.WaitGroup
	for _, f := range t.closers {
		wg.Go(f)
	}
	wg.Wait()
}

type traffic struct{ writes, bytes atomic.Int64 }

type countedConn struct {
	net.Conn
	sent *traffic
}

func (c countedConn) Write(p []byte) (int, error) {
	c.sent.writes.Add(1)
	c.sent.bytes.Add(int64(len(p)))
	return c.Conn.Write(p)
}

func (t *trial) countTraffic() {
	t.sent = map[string]*traffic{}
	for _, addr := range t.servers.Addrs() {
		t.sent[addr] = new(traffic)
	}
	dial := t.dial
	t.dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return countedConn{conn, t.sent[addr]}, nil
	}
}

// idle lets the window pass, and returns what the busiest server was sent meanwhile.
func (t *trial) idle() sample {
	for _, sent := range t.sent {
		sent.writes.Store(0)
		sent.bytes.Store(0)
	}
	time.Sleep(t.window)
	s := sample{}
	for _, sent := range t.sent {
		s[requests] = max(s[requests], float64(sent.writes.Load())/t.window.Seconds())
		s[kilobytes] = max(s[kilobytes], float64(sent.bytes.Load())/1000/t.window.Seconds())
	}
	return s
}
