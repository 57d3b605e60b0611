package redisnode

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/doctor"
	"github.com/dlock/dlock/internal/outage"
)

// maxSkew is far more than a clock under NTP is ever off by.
const maxSkew = time.Second

// A Report is what one Redis tells dlock doctor of itself.
type Report struct {
	Addr string
	Info *redis.InfoCmd

	config *redis.MapStringStringCmd
	users  *redis.StringSliceCmd
	clock  *redis.TimeCmd
	// The server read its clock between these two times.
	sent, answered time.Time
}

// WithClient calls fn with a client of addr that connects as the backend does.
func WithClient[T any](ctx context.Context, u *backend.URL, addr string, fn func(*redis.Client) (T, error)) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return fn(Connect(ctx, u, addr, 0, outage.Limit))
}

// Reports returns those of the servers that answer.
func Reports(ctx context.Context, e *doctor.Exam, addrs []string) []Report {
	return doctor.AskAll(ctx, e, "INFO", addrs, func(ctx context.Context, addr string) (Report, error) {
		return WithClient(ctx, e.URL, addr, func(c *redis.Client) (Report, error) {
			s := Report{Addr: addr, Info: c.InfoMap(ctx)}
			if s.Info.Err() == nil {
				s.config, s.users = c.ConfigGet(ctx, "*append*"), c.ACLList(ctx)
				s.sent, s.clock, s.answered = time.Now(), c.Time(ctx), time.Now()
			}
			return s, s.Info.Err()
		})
	})
}

// GuardAdvice is the sentence that offers restart_guard in place of persistence.
func GuardAdvice(e *doctor.Exam) string {
	return fmt.Sprintf(" Or add restart_guard=%v to every client's URL.", e.TTL)
}

// Check looks for what endangers a lock on any Redis, alone or in a quorum.
// The guardAdvice is [GuardAdvice], or empty where restart_guard cannot be used.
func (s Report) Check(e *doctor.Exam, guardAdvice string) {
	s.checkEviction(e)
	if guard, _ := e.URL.Duration("restart_guard"); guard < e.TTL {
		s.checkPersistence(e, guardAdvice)
	}
	s.checkClock(e)
}

func (s Report) checkEviction(e *doctor.Exam) {
	const fix = "Set maxmemory-policy to noeviction. If this server is a cache, keep locks on another."
	switch policy := s.Info.Item("Memory", "maxmemory_policy"); {
	case policy == "noeviction":
	case s.Info.Item("Memory", "maxmemory") == "0":
		e.Add(doctor.Warning, "eviction", fmt.Sprintf("maxmemory-policy is %q, which will drop held locks once maxmemory is set.", policy), fix, s.Addr)
	default:
		e.Add(doctor.Danger, "eviction", fmt.Sprintf("maxmemory-policy is %q, which drops held locks when memory is full.", policy), fix, s.Addr)
	}
}

func (s Report) checkPersistence(e *doctor.Exam, guardAdvice string) {
	fix := "Set appendonly yes, appendfsync always and no-appendfsync-on-rewrite no." + guardAdvice
	switch {
	case s.Info.Item("Persistence", "aof_enabled") != "1":
		e.Add(doctor.Danger, "persistence", "There is no append-only file, so a restart forgets locks that are held.", fix, s.Addr)
	case s.config.Err() != nil:
		e.Unchecked("appendfsync", s.config.Err(), s.Addr)
	case !syncs(s.config.Val()):
		e.Add(doctor.Danger, "persistence", "Not every write is synced, so a crash forgets the newest locks.", fix, s.Addr)
	case s.users.Err() != nil:
		e.Unchecked("ACL LIST", s.users.Err(), s.Addr)
	case !replays(s.users.Val()):
		e.Add(doctor.Danger, "default-user",
			"The default user may not write every key. Many versions replay the append-only file with its rights, so a restart forgets locks that are held.",
			"Give it the rights but no login: user default off ~* &* +@all", s.Addr)
	}
}

// checkClock claims only the offset that the round trip cannot explain.
func (s Report) checkClock(e *doctor.Exam) {
	clock, err := s.clock.Result()
	if err != nil {
		e.Unchecked("TIME", err, s.Addr)
		return
	}
	by, way := clock.Sub(s.answered), "ahead of"
	if by < 0 {
		by, way = s.sent.Sub(clock), "behind"
	}
	if by > maxSkew {
		e.Add(doctor.Danger, "clock-skew",
			fmt.Sprintf("The server's clock is %v %s this machine's. Locks expire early if it is stepped forward, or on a failover to a later clock.", by.Round(time.Second), way),
			"Run NTP on both machines, set to slew the clock and never to step it.", s.Addr)
	}
}
