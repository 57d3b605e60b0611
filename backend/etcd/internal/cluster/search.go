package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// headStart is how long a doubted link has to answer before others are dialled.
const headStart = 100 * time.Millisecond

// A search for a link is shared by all who need one.
type search struct {
	done chan struct{}
	link *link
	err  error
}

func (c *Cluster) startSearchLocked() {
	if c.search == nil && c.ctx.Err() == nil {
		c.search = &search{done: make(chan struct{})}
		suspect, rest := c.suspect, c.redial.NextBackOff()
		c.tasks.Go(func() { c.reconnect(suspect, rest) })
	}
}

// reconnect runs one search. If that fails, it rests before another can start.
func (c *Cluster) reconnect(suspect *link, rest time.Duration) {
	// A connection takes several round trips, where a request takes one.
	ctx, cancel := context.WithTimeout(c.ctx, c.timeout+rest*4)
	defer cancel()
	l, err := c.race(ctx, suspect)
	if err != nil {
		outage.Sleep(ctx, rest)
	} else if suspect != nil && suspect != l {
		suspect.close()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failure = err; err == nil {
		c.link, c.suspect = l, nil
		c.noteCensusLocked(l.census)
		c.redial.Reset()
	}
	c.search.link, c.search.err = l, err
	close(c.search.done)
	c.search = nil
}

// A dialled is the result of connecting to one endpoint.
type dialled struct {
	link  *link
	err   error
	again bool // the endpoint has failed before
}

// race connects to every endpoint at once, and returns the first link that has a
// quorum behind it. That may be suspect, which is optional. The race is lost when every
// endpoint has failed. Until then those that have are asked again, because during an
// election the members that work fail at once, and a frozen leader never answers.
func (c *Cluster) race(ctx context.Context, suspect *link) (*link, error) {
	endpoints := c.config.Endpoints()
	if len(endpoints) == 0 {
		return nil, errors.New("etcd: the client has no endpoints")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, revived, over := make(chan dialled), make(chan struct{}), make(chan struct{})
	defer close(over)
	if suspect != nil {
		c.tasks.Go(func() {
			if _, err := suspect.term(suspect.context(ctx)); err == nil {
				close(revived)
			}
		})
	}
	for _, endpoint := range endpoints {
		c.tasks.Go(func() {
			if suspect != nil {
				outage.Sleep(ctx, headStart)
			}
			for retry, again := outage.Backoff(c.config.TTL), false; ; again = true {
				l, err := c.connect(ctx, endpoint)
				if err == nil || !again {
					select {
					case results <- dialled{l, err, again}:
					case <-over:
						l.close()
					}
				}
				final := err == nil || backend.IsPermanent(err) || kindOf(err) == badEndpoint
				if final || !outage.Sleep(ctx, headStart+retry.NextBackOff()) {
					return
				}
			}
		})
	}

	var failures []error
	for answered := range len(endpoints) {
		select {
		case <-revived:
			return suspect, nil
		case r := <-results:
			switch {
			case r.err == nil && len(r.link.members) >= len(endpoints):
				return r.link, nil
			case r.again: // its failure is among those answered
				return c.compare(r.link, results, len(endpoints)-answered)
			case r.err == nil:
				return c.compare(r.link, results, len(endpoints)-answered-1)
			case backend.IsPermanent(r.err): // the other members would say the same
				return nil, r.err
			}
			failures = append(failures, r.err)
		}
	}
	// A fault in one member's set-up is for good only if no other could take its place.
	if slices.ContainsFunc(failures, func(err error) bool { return kindOf(err) != badEndpoint }) {
		return nil, errors.Join(failures...)
	}
	return nil, backend.Permanent(errors.Join(failures...))
}

// compare returns first, unless another endpoint turns out to be in another
// cluster: clients would then each pick one, and not exclude each other. It is for
// a cluster that has fewer members than endpoints were listed.
func (c *Cluster) compare(first *link, results <-chan dialled, pending int) (*link, error) {
	limit := time.After(c.silence)
	for pending > 0 {
		select {
		case r := <-results:
			if !r.again {
				pending--
			}
			r.link.close()
			if r.err == nil && !first.sameCluster(r.link) {
				first.close()
				return nil, backend.Permanent(fmt.Errorf(
					"%s and %s are not members of one etcd cluster, so their clients would not exclude each other", first.endpoint, r.link.endpoint))
			}
		case <-limit:
			return first, nil
		}
	}
	return first, nil
}
