package session

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// configPath lists the members of an ensemble. A follower or an observer rewrites
// it whenever it joins. A leader or a standalone server shows what was in its
// snapshot, which may come from an ensemble that is long gone.
const configPath = "/zookeeper/config"

var (
	tickLine     = regexp.MustCompile(`(?m)^tickTime=(\d{1,9})\r?$`)
	modeLine     = regexp.MustCompile(`(?m)^Mode: (\S+)`)
	observerLine = regexp.MustCompile(`(?m)^server\.(\d+)=.*:observer`)
)

// A quorum says whether writes go to a majority of three or more servers.
type quorum uint8

const (
	quorumPending quorum = iota
	quorumShown
	quorumNotShown
)

// Guarantees returns what the servers have shown of the set-up, and what they may
// yet show.
func (s *Session) Guarantees() (known, pending backend.Guarantees) {
	// Every write is logged before it is answered, and every release that has
	// configPath times sessions by a monotonic clock.
	known = backend.SurvivesRestart | backend.SurvivesClockJump
	switch s.shown() {
	case quorumShown:
		known |= backend.SurvivesNodeLoss
	case quorumPending:
		pending = backend.SurvivesNodeLoss
	case quorumNotShown:
	}
	return known, pending
}

func (s *Session) shown() quorum {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.quorum
}

// Tick returns the ensemble's tickTime. It is zero on a standalone server.
func (s *Session) Tick() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tick
}

// survey learns the tick and the quorum from the server of c. It fails if it
// cannot learn the tick. The quorum may still be pending when it returns.
func (s *Session) survey(ctx context.Context, c *Conn) error {
	if c.wire.standalone {
		s.setQuorum(c, false)
		return nil
	}
	// "conf" gives the settings that are in force, but is off by default. A server
	// that was slow to connect gets longer to answer.
	conf := c.dialer.command(ctx, c.wire.addr, 2*time.Second+2*time.Since(c.wire.sent), "conf")
	if tick := tickLine.FindStringSubmatch(conf); tick != nil {
		millis, _ := strconv.Atoi(tick[1])
		s.setTick(c, time.Duration(millis)*time.Millisecond)
		s.setQuorum(c, hasThreeVoters(conf))
		return nil
	}

	asked := make(chan struct{})
	s.workers.Go(func() {
		defer close(asked)
		s.setQuorum(c, hasThreeVoters(c.wire.config) && s.findFollower(c))
	})
	// No other request tells the tick, but the shortest session is two of them.
	w, err := c.dialer.open(ctx, c.wire.addr, maxTimeout, key{}, time.Millisecond)
	if err != nil {
		return fmt.Errorf("%s: %w", c.wire.addr, err)
	}
	w.discard()
	s.setTick(c, w.ttl/2)
	select {
	case <-asked:
	case <-time.After(time.Second):
	case <-ctx.Done():
	}
	return nil
}

// resurvey follows a reconnect, since a server that has restarted may have other
// settings. If the server does not tell its tick, the last one known stands.
func (s *Session) resurvey(c *Conn) {
	for outage.Sleep(c.life, 2*c.period()) { // first let the other clients back in
		if s.survey(c.life, c) == nil || s.Tick() != 0 {
			return
		}
	}
}

func (s *Session) setTick(c *Conn, tick time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tick = tick
	c.setTick(tick)
}

func (s *Session) setQuorum(c *Conn, shown bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !c.Alive(): // the survey of the next Conn decides
	case shown:
		s.quorum = quorumShown
	default:
		s.quorum = quorumNotShown
	}
}

// findFollower reports whether the list of members in configPath is of an ensemble
// that is running.
func (s *Session) findFollower(c *Conn) bool {
	ctx, cancel := context.WithTimeout(c.life, maxTimeout)
	defer cancel()
	mode := func(addr string) string {
		for retry := redials(maxTimeout); ; {
			if mode := c.dialer.mode(ctx, addr, maxTimeout); mode != "" || !outage.Sleep(ctx, retry.NextBackOff()) {
				return mode
			}
		}
	}
	if own := mode(c.wire.addr); own != "leader" {
		return own == "follower" || own == "observer"
	}

	// A leader may lead nobody. One address can stand for several servers, so each
	// is asked more than once.
	var found atomic.Bool
	var asking sync.WaitGroup
	for _, addr := range s.cfg.Servers {
		asking.Go(func() {
			for i := 0; i < 12 && ctx.Err() == nil; i++ {
				if mode(addr) == "follower" {
					found.Store(true)
					cancel()
				}
			}
		})
	}
	asking.Wait()
	return found.Load()
}

// mode returns the role of a server, or "" if it does not say. It asks with
// "srvr", the one command that a server always allows.
func (d dialer) mode(ctx context.Context, addr string, limit time.Duration) string {
	if line := modeLine.FindStringSubmatch(d.command(ctx, addr, limit, "srvr")); line != nil {
		return line[1]
	}
	return ""
}

// hasThreeVoters reads a list of members. Under weights, one server can be a
// quorum by itself.
func hasThreeVoters(members string) bool {
	return strings.Count(members, ":participant") >= 3 && !strings.Contains(members, "\nweight.")
}

// isObserver reports whether a list of members has the server as an observer.
func isObserver(members string, server byte) bool {
	for _, line := range observerLine.FindAllStringSubmatch(members, -1) {
		if id, _ := strconv.ParseUint(line[1], 10, 64); byte(id) == server {
			return true
		}
	}
	return false
}

// refuseStrangers fails if another listed address leads to a different server than
// the standalone one of own: clients would then lock on either. Two addresses of
// one server know the same sessions. An address that is slow to say is let pass.
func (s *Session) refuseStrangers(ctx context.Context, d dialer, own *wire) error {
	if len(s.cfg.Servers) == 1 {
		return nil
	}
	// The question would take a session from its connection, so it is not asked of own's.
	trial, err := d.open(ctx, own.addr, maxTimeout, key{}, own.ttl)
	if err != nil {
		return nil // no evidence either way
	}
	defer trial.discard()
	limit := headStart/2 + 2*time.Since(trial.sent)
	var asking errgroup.Group
	for _, addr := range s.cfg.Servers {
		if addr == own.addr {
			continue
		}
		asking.Go(func() error {
			w, err := d.open(ctx, addr, limit, trial.key, own.ttl)
			if err == nil {
				_ = w.Close() // to end the session would mislead the others who ask
			} else if errors.Is(err, errExpired) && time.Since(trial.sent) < trial.ttl {
				return backend.Permanent(fmt.Errorf("%s and %s are not members of one ensemble, so their locks would not exclude each other", own.addr, addr))
			}
			return nil
		})
	}
	return asking.Wait()
}
