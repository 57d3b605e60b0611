package integration_test

import (
	"context"
	"errors"

	"github.com/go-zookeeper/zk"
	goredis "github.com/redis/go-redis/v9"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/dlock/dlock/integration/testbed"
)

// plant returns the suite's Plant hook. It writes with each server's own client,
// at the places that docs/storage-format.md gives.
func plant(s *testbed.Setup) func(ctx context.Context, prefix, name string, data []byte) error {
	store := plantInRedis
	switch s.Spec.Kind {
	case testbed.Etcd:
		store = plantInEtcd
	case testbed.ZooKeeper:
		store = plantInZooKeeper
	default:
	}
	return func(ctx context.Context, prefix, name string, data []byte) error {
		return store(ctx, s, prefix+name, data)
	}
}

// plantInRedis writes to every node that takes the key.
func plantInRedis(ctx context.Context, s *testbed.Setup, key string, data []byte) (failure error) {
	for _, node := range s.Nodes {
		options := &goredis.Options{Addr: node.Addr, TLSConfig: s.TLSConfig(), MaxRetries: -1}
		if s.Spec.Password {
			options.Username, options.Password = testbed.Username, testbed.Password
		}
		raw := goredis.NewClient(options)
		err := raw.Set(ctx, key, data, 0).Err()
		if goredis.HasErrorPrefix(err, "MOVED") || goredis.HasErrorPrefix(err, "READONLY") {
			err = nil
		}
		failure = errors.Join(failure, err, raw.Close())
	}
	return failure
}

func plantInEtcd(ctx context.Context, s *testbed.Setup, queue string, data []byte) error {
	config := clientv3.Config{Context: ctx, Endpoints: s.Addrs(), TLS: s.TLSConfig(), Logger: zap.NewNop()}
	if s.Spec.Password {
		config.Username, config.Password = testbed.Username, testbed.Password
	}
	raw, err := clientv3.New(config)
	if err != nil {
		return err
	}
	_, err = raw.Put(ctx, queue+"/foreign", string(data))
	return errors.Join(err, raw.Close())
}

func plantInZooKeeper(_ context.Context, s *testbed.Setup, queue string, data []byte) error {
	raw, err := zkConnect(s)
	if err != nil {
		return err
	}
	defer raw.Close()
	open := zk.WorldACL(zk.PermAll)
	_, err = raw.Multi(
		&zk.CreateRequest{Path: queue, Acl: open},
		&zk.CreateRequest{Path: queue + "/foreign-", Data: data, Acl: open, Flags: zk.FlagSequence},
	)
	return err
}
