package integration_test

import (
	"context"
	"crypto/x509"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
)

func redisGuaranteeInDoubt(t *testing.T, s *testbed.Setup, raw *goredis.Client) {
	redisSet(t, raw, "appendfsync", "always")
	redisSet(t, raw, "appendonly", "yes")
	guaranteeInDoubt(t, s, dlock.SurvivesRestart)
}

// guaranteeInDoubt breaks every connection, and then keeps the client from reading the
// servers again. For all that it knows, they are others.
func guaranteeInDoubt(t *testing.T, s *testbed.Setup, g dlock.Guarantees) {
	type login struct {
		password string
		err      error
	}
	good := &login{password: testbed.Password}
	for cause, bad := range map[string]*login{
		"refused":     good, // by the proxy
		"WRONGPASS":   {password: "stale"},
		"credentials": {err: x509.UnknownAuthorityError{}}, // of the secret store, and no reason to give up
	} {
		proxy := faultnet.New(s.Dial)
		t.Cleanup(proxy.Close)
		var current atomic.Pointer[login]
		var reported atomic.Bool
		current.Store(good)
		c := open(t, strings.Replace(s.URL(slowBeat, "prefix=doubt:"), ":"+testbed.Password+"@", "@", 1), dlock.WithDialer(proxy.Dial), dlock.Require(g),
			dlock.WithCredentials(func(context.Context) (string, string, error) { l := current.Load(); return "", l.password, l.err }),
			dlock.WithObserver(func(_ context.Context, e dlock.Event) {
				if e.Kind == dlock.EventRetry && strings.Contains(e.Err.Error(), cause) {
					reported.Store(true)
				}
			}))
		must(t, <-turn(t, c.Mutex("a")))

		if current.Store(bad); bad == good {
			proxy.Refuse()
		}
		proxy.Reset()
		await(t, "the guarantee is in doubt", func() bool { return !c.Guarantees().Has(g) })
		namesCause(t, cause, time.Second/2, c.Ping)
		if c.Guarantees().Has(g) {
			t.Errorf("%s: %v is claimed of servers that were not read", cause, g)
		}
		waiter := turn(t, c.Mutex("a"))
		await(t, "a waiter reports "+cause, func() bool { return reported.Load() || len(waiter) > 0 })

		current.Store(good)
		proxy.Heal()
		must(t, errors.Join(<-waiter, c.Close()))
	}
}
