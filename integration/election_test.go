package integration_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/election"
	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
)

// A campaign is three candidates, each on a link of its own, and an observer. It
// fails the test if two terms overlap, or a token does not rise.
type campaign struct {
	t        *testing.T
	name     string
	observer *dlock.Client
	links    map[string]*faultnet.Proxy // by the candidate's value

	mu       sync.Mutex
	term     election.Term // the latest that began
	leading  int
	observed election.Term
}

func newCampaign(t *testing.T, s *testbed.Setup, name string) *campaign {
	const ttl = "ttl=3s"
	c := &campaign{t: t, name: name, observer: open(t, s.URL(ttl)), links: map[string]*faultnet.Proxy{}}
	clients := map[string]*dlock.Client{}
	for _, value := range []string{"a:80", "b:80", "c:80"} {
		clients[value], c.links[value] = openProxied(t, s, ttl)
	}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for value, client := range clients {
		running.Go(func() {
			if err := election.Run(t.Context(), client, name, value, c.lead); !errors.Is(err, context.Canceled) {
				t.Errorf("%s left the campaign: %v", value, err)
			}
		})
	}
	running.Go(func() {
		for term, err := range election.Observe(t.Context(), c.observer, name) {
			if err != nil && !errors.Is(err, context.Canceled) {
				t.Errorf("Observe: %v", err)
			}
			c.mu.Lock()
			c.observed = term
			c.mu.Unlock()
		}
	})
	return c
}

func (c *campaign) lead(ctx context.Context, term election.Term) error {
	c.mu.Lock()
	if c.leading++; c.leading > 1 || term.Token <= c.term.Token {
		c.t.Errorf("the term %+v began after %+v, with %d leading", term, c.term, c.leading)
	}
	c.term = term
	c.mu.Unlock()

	<-ctx.Done()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.leading--
	return nil
}

// after waits for a later term, on which its leader, Observe and Leader all agree.
func (c *campaign) after(last election.Term) (term election.Term) {
	c.t.Helper()
	await(c.t, "all agree on a new leader", func() bool {
		term, _ = election.Leader(c.t.Context(), c.observer, c.name)
		c.mu.Lock()
		defer c.mu.Unlock()
		return term.Token > last.Token && c.leading == 1 && term == c.term && term == c.observed
	})
	return term
}

func electionCutOff(t *testing.T, s *testbed.Setup) {
	c := newCampaign(t, s, "cut-off leaders")
	term := c.after(election.Term{})
	for _, cut := range []func(*faultnet.Proxy){(*faultnet.Proxy).Silence, (*faultnet.Proxy).Refuse} {
		link := c.links[term.Value]
		cut(link)
		term = c.after(term)
		link.Heal()
	}
	must(t, c.observer.BreakToken(bounded(t), c.name, term.Token))
	c.after(term)
}

// electionFailover cuts the leader off, so that it cannot be told anything, while the
// servers suffer the worst that they claim to survive.
func electionFailover(t *testing.T, s *testbed.Setup) {
	c := newCampaign(t, s, "failover")
	term := c.after(election.Term{})
	link := c.links[term.Value]
	link.Silence()
	defer link.Heal()
	if len(s.Nodes) == 1 {
		must(t, s.Nodes[0].Restart(bounded(t)))
	} else {
		_, err := stopMinority(bounded(t), s)
		must(t, err)
	}
	c.after(term)
}
